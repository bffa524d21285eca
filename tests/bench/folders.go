//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

// A job of these rows copies a folder of Width files of Size bytes into an empty place.
var folderRows = []row{
	{name: "rdmacp-small", unit: microseconds, target: 1, peerName: rsyncDaemon,
		ours: job{Kind: "rdmacp", Size: 4 * kib, Width: 2000}, peer: ofKind("rsync", "tcp")},
	{name: "rdmacp-large", unit: microseconds, target: 0.7, peerName: rsyncDaemon,
		ours: job{Kind: "rdmacp", Size: 128 * mib, Width: 4}, peer: ofKind("rsync", "tcp")},
}

const (
	rsyncDaemon    = "rsync -a from its daemon"
	filesPerFolder = 100
)

// copier returns the command lines of a server of dir/source, and of a client that lacks
// only its destination.
type copier func(ctx context.Context, dir string, port int) (server, client []string, err error)

func rdmacp(ctx context.Context, dir string, port int) (server, client []string, err error) {
	program, addr := filepath.Join(dir, "rdmacp"), fmt.Sprint("127.0.0.1:", port)
	tree, err := release.Current(ctx)
	if err == nil {
		_, err = tree.Run(ctx, "go", "build", "-o", program, "./cmd/rdmacp")
	}
	return []string{program, "serve", "-addr", addr, dir + "/source"}, []string{program, "get", "-addr", addr, "source"}, err
}

func rsync(_ context.Context, dir string, port int) (server, client []string, err error) {
	_, err = exec.LookPath("rsync")
	if err != nil {
		return nil, nil, errors.New("the peer, rsync, is not installed; get it with: apt-get install rsync")
	}
	config := fmt.Sprintf("use chroot = no\nreverse lookup = no\nlog file = %[1]s/log\n[source]\npath = %[1]s/source\n", dir)
	server = []string{"rsync", "--daemon", "--no-detach", "--address=127.0.0.1", "--port=" + strconv.Itoa(port), "--config=" + dir + "/config"}
	client = []string{"rsync", "-a", fmt.Sprintf("rsync://127.0.0.1:%d/source/", port)}
	// Under root, the daemon reads as nobody.
	return server, client, errors.Join(os.Chmod(dir, 0o755), os.WriteFile(dir+"/config", []byte(config), 0o600))
}

func (j job) makeFolder(dir string) (err error) {
	content, random := make([]byte, j.Size), rand.NewChaCha8([32]byte{})
	for i := 0; i < j.Width && err == nil; i++ {
		folder := filepath.Join(dir, strconv.Itoa(i/filesPerFolder))
		_, _ = random.Read(content)
		err = errors.Join(os.MkdirAll(folder, 0o755), os.WriteFile(filepath.Join(folder, strconv.Itoa(i)), content, 0o644))
	}
	return err
}

// drive runs the server itself, because that is another program.
func (c copier) drive(j job) (outcome, error) {
	ctx, cancel := context.WithTimeout(context.Background(), roundPatience)
	defer cancel()
	dir, err := os.MkdirTemp("", "bench")
	if err != nil {
		return outcome{}, err
	}
	defer os.RemoveAll(dir)
	vacant, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return outcome{}, err
	}
	port := vacant.Addr().(*net.TCPAddr).Port
	serve, get, err := c(ctx, dir, port)
	err = errors.Join(err, j.makeFolder(dir+"/source"), vacant.Close())
	if err != nil {
		return outcome{}, err
	}
	server := exec.CommandContext(ctx, serve[0], serve[1:]...)
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	err = server.Start()
	if err != nil {
		return outcome{}, err
	}
	var got outcome
	var warmUps, copies int
	err = awaitListener(ctx, port)
	if err == nil {
		_, warmUps, err = timeCopies(ctx, get, dir+"/warm-up", j.warmUp())
	}
	if err == nil {
		got, copies, err = timeCopies(ctx, get, dir+"/copy", j.Length)
	}
	cancel()
	_ = server.Wait()
	got.CPUEach += cpuOf(server).Seconds() / float64(max(1, warmUps+copies))
	return got, err
}

// timeCopies times the whole of each run of the client. Every copy has a place of its own,
// because ext4 is slow to make files where some have just been deleted.
func timeCopies(ctx context.Context, get []string, out string, length time.Duration) (got outcome, copies int, err error) {
	var took, cpu time.Duration
	for ; took < length; copies++ {
		client := exec.CommandContext(ctx, get[0], append(get[1:], fmt.Sprint(out, copies))...)
		start := time.Now()
		output, err := client.CombinedOutput()
		if err != nil {
			return got, copies, fmt.Errorf("%v: %w\n%s", client, err, output)
		}
		took, cpu = took+time.Since(start), cpu+cpuOf(client)
		err = emptyFiles(fmt.Sprint(out, copies))
		if err != nil {
			return got, copies, err
		}
	}
	return outcome{PerSecond: float64(copies) / took.Seconds(), CPUEach: cpu.Seconds() / float64(copies)}, copies, nil
}

// emptyFiles leaves a copy's page cache to the next. A virtual machine's host takes back
// memory that stays free for a second or two, and using that again costs more than the copy.
func emptyFiles(dir string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return os.Truncate(path, 0)
	})
}

// cpuOf includes the processes that a command has waited for.
func cpuOf(finished *exec.Cmd) time.Duration {
	return finished.ProcessState.UserTime() + finished.ProcessState.SystemTime()
}
