//go:build linux

package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/pprof"
	"slices"
	"strings"
	"time"
)

const (
	// roleVariable holds the job of a process that is one end of a round.
	roleVariable = "RDMAREACTOR_BENCH_JOB"
	// profileVariable names a folder for each end's CPU profile.
	profileVariable = "RDMAREACTOR_BENCH_PROFILES"
	// roundPatience bounds a round, beyond its length.
	roundPatience = 2 * time.Minute
)

func play(encoded string) error {
	var j job
	err := json.Unmarshal([]byte(encoded), &j)
	if err == nil {
		err = j.startProfile()
	}
	if err != nil {
		return err
	}
	defer pprof.StopCPUProfile()
	if j.Addr == "" {
		return j.playServer()
	}
	return j.playClient()
}

func (j job) startProfile() error {
	dir := os.Getenv(profileVariable)
	if dir == "" {
		return nil
	}
	side := "client"
	if j.Addr == "" {
		side = "server"
	}
	file, err := os.Create(fmt.Sprintf("%s/%s-%s-%s.prof", dir, j.Kind, cmp.Or(j.Network, "ours"), side))
	if err != nil {
		return err
	}
	return pprof.StartCPUProfile(file)
}

func (j job) playServer() error {
	addr, err := kinds[j.Kind].serve(j)
	if err != nil {
		return err
	}
	fmt.Println(addr)
	// The server lasts as long as its parent keeps this open.
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func (j job) playClient() error {
	got, err := kinds[j.Kind].drive(j)
	if err != nil {
		return err
	}
	mappings, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return err
	}
	hasRings := bytes.Contains(mappings, []byte("memfd:rdmareactor"))
	if j.Network == "" && !j.Near && hasRings != j.Rings {
		return errors.New("the messages did not take the path that the row is meant to measure")
	}
	return json.NewEncoder(os.Stdout).Encode(got)
}

// command prepares one end, as the argument of the wrapper if there is one.
func (j job) command(ctx context.Context, wrapper ...string) *exec.Cmd {
	encoded, _ := json.Marshal(j)
	words := slices.Concat(wrapper, []string{cmp.Or(j.program, fmt.Sprintf("/proc/%d/exe", os.Getpid()))})
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	cmd.Env = append(os.Environ(), roleVariable+"="+string(encoded))
	cmd.Stderr = new(bytes.Buffer)
	return cmd
}

// failure adds what an end has said. That is not shown otherwise, because a round ends with
// its client's exit, of which a server may well complain.
func failure(what string, cmd *exec.Cmd, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the %s failed: %w\n%.4000s", what, err, cmd.Stderr)
}

// run starts the job's server and client.
func (j job) run(ctx context.Context, length time.Duration) (got outcome, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*length+roundPatience)
	defer cancel()
	if j.Kind == "count" {
		return j.countInstructions(ctx)
	}
	j.Length = max(length, roundTrips*j.Link.RoundTrip)
	server := j.command(ctx)
	lifeline, inErr := server.StdinPipe()
	output, outErr := server.StdoutPipe()
	err = errors.Join(inErr, outErr, server.Start())
	if err != nil {
		return got, err
	}
	defer func() { err = errors.Join(err, lifeline.Close(), failure("server", server, server.Wait())) }()
	line, err := bufio.NewReader(output).ReadString('\n')
	if err != nil {
		return got, fmt.Errorf("the %s server did not start: %w", j.Kind, err)
	}
	j.Addr, j.ServerPID = strings.TrimSpace(line), server.Process.Pid
	if j.Link != (link{}) {
		j.Addr, err = j.Link.relay(ctx, j.Addr)
		if err != nil {
			return got, err
		}
	}
	client := j.command(ctx)
	report, err := client.Output()
	if err != nil {
		return got, failure("client", client, err)
	}
	err = json.Unmarshal(report, &got)
	return got, err
}
