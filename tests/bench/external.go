//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

const (
	// guestVariable is set inside the guest, the only place where guestAddr exists.
	guestVariable = "RDMAREACTOR_BENCH_GUEST"
	guestAddr     = "192.0.2.1"
)

// runTool runs a stock program as server and client, and returns the fields of
// the last line of the client's output that starts with a number.
func runTool(ctx context.Context, name, debianPackage string, env []string, args ...string) ([]string, error) {
	_, err := exec.LookPath(name)
	if err != nil {
		return nil, fmt.Errorf("the peer, %s, is not installed; get it with: apt-get install %s", name, debianPackage)
	}
	vacant, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	port := vacant.Addr().(*net.TCPAddr).Port
	_ = vacant.Close()
	ctx, cancel := context.WithTimeout(ctx, roundPatience)
	defer cancel()
	command := func(more ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, name, append(append([]string{"-p", strconv.Itoa(port)}, args...), more...)...)
		cmd.Env = append(os.Environ(), env...)
		return cmd
	}
	server := command()
	err = server.Start()
	if err != nil {
		return nil, err
	}
	defer func() {
		cancel()
		_ = server.Wait()
	}()
	err = awaitListener(ctx, port)
	if err != nil {
		return nil, fmt.Errorf("the %s server did not listen: %w", name, err)
	}
	output, err := command("127.0.0.1").CombinedOutput()
	var last []string
	for line := range strings.Lines(string(output)) {
		fields := strings.Fields(strings.ReplaceAll(line, ",", " "))
		if len(fields) >= 6 && fields[0][0] >= '0' && fields[0][0] <= '9' {
			last = fields
		}
	}
	if err != nil || last == nil {
		return nil, fmt.Errorf("%s gave no result (%w):\n%s", name, err, output)
	}
	return last, nil
}

// awaitListener looks in the kernel's tables, since the tools take one connection only.
func awaitListener(ctx context.Context, port int) error {
	for ctx.Err() == nil {
		v4, _ := os.ReadFile("/proc/net/tcp")
		v6, _ := os.ReadFile("/proc/net/tcp6")
		for line := range strings.Lines(string(v4) + string(v6)) {
			const listening = "0A"
			f := strings.Fields(line)
			if len(f) > 3 && f[3] == listening && strings.HasSuffix(f[1], fmt.Sprintf(":%04X", port)) {
				return nil
			}
		}
		time.Sleep(20 * time.Millisecond)
	}
	return ctx.Err()
}

// overTCP holds UCX to TCP. Without it, UCX chooses shared memory.
var overTCP = []string{"UCX_TLS=tcp", "UCX_NET_DEVICES=lo"}

// ucx runs about perSecond iterations for each second of a round. Its latency
// test counts two messages, and so half an operation, for each way.
func ucx(transports []string, test string, perSecond int, operationsPerMessage float64) contender {
	return func(ctx context.Context, ours job, length time.Duration) (outcome, error) {
		n := max(100, int(float64(perSecond)*length.Seconds()))
		fields, err := runTool(ctx, "ucx_perftest", "ucx-utils", transports,
			"-t", test, "-s", strconv.Itoa(ours.Size), "-n", strconv.Itoa(n), "-w", strconv.Itoa(n/4), "-f", "-v")
		if err != nil {
			return outcome{}, err
		}
		const overallLatency = 3
		each, err := strconv.ParseFloat(fields[overallLatency], 64)
		return outcome{PerSecond: 1e6 / each * operationsPerMessage}, err
	}
}

func ibSendLat(ctx context.Context, ours job, length time.Duration) (outcome, error) {
	fields, err := runTool(ctx, "ib_send_lat", "perftest", nil, "-d", "rxe0", "-x", "1", "-F",
		"-s", strconv.Itoa(ours.Size), "-n", strconv.Itoa(max(100, int(3000*length.Seconds()))))
	if err != nil {
		return outcome{}, err
	}
	const averageOneWay = 5
	oneWay, err := strconv.ParseFloat(fields[averageOneWay], 64)
	return outcome{PerSecond: 1e6 / (2 * oneWay)}, err
}

// runInGuest builds this program with the ibv provider and runs it beside Soft-RoCE.
// The guest has no compiler, so the release is built here too if it is needed.
func runInGuest(ctx context.Context, withRelease bool, args ...string) ([]byte, error) {
	tree, err := release.Current(ctx)
	if err != nil {
		return nil, fmt.Errorf("run this from a checkout: %w", err)
	}
	dir, err := os.MkdirTemp("", "bench")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	_, err = tree.Run(ctx, "tests/vm/guest", "-prepare")
	if err != nil {
		return nil, fmt.Errorf("the guest needs Debian 12, and root once to install QEMU and perftest: %w", err)
	}
	program, old := filepath.Join(dir, "bench"), ""
	err = build(ctx, tree, program, "ibverbs")
	if err == nil && withRelease {
		old, err = buildRelease(ctx, dir, "ibverbs")
	}
	if err != nil {
		return nil, err
	}
	fmt.Fprintln(os.Stderr, "starting the guest")
	var output bytes.Buffer
	cmd := exec.CommandContext(ctx, "tests/vm/guest", append([]string{"env", guestVariable + "=1", releaseVariable + "=" + old, program}, args...)...)
	cmd.Dir, cmd.Stderr, cmd.Stdout = string(tree), os.Stderr, progress{&output}
	err = cmd.Run()
	if err != nil {
		return nil, fmt.Errorf("the run in the guest failed: %w", err)
	}
	return output.Bytes(), nil
}

// progress keeps the guest's one stream of output, and shows it as it comes.
type progress struct{ kept *bytes.Buffer }

func (p progress) Write(b []byte) (int, error) {
	_, _ = os.Stderr.Write(b)
	return p.kept.Write(b)
}

func measureInGuest(ctx context.Context, name string, o options) (result, error) {
	args := []string{"-json", "-only", name, "-rounds", strconv.Itoa(o.rounds), "-time", o.length.String(),
		"-seed", strconv.FormatUint(o.seed, 10), "-release=" + strconv.FormatBool(o.againstRelease)}
	output, err := runInGuest(ctx, o.againstRelease, args...)
	if err != nil {
		return result{}, err
	}
	var results map[string]result
	start := bytes.IndexByte(output, '{')
	if start < 0 {
		return result{}, errors.New("the guest gave no result")
	}
	err = json.Unmarshal(output[start:], &results)
	return results[name], err
}
