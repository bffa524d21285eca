//go:build linux

package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/pprof"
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

// job tells a process what to do. It is the server if Addr is empty.
type job struct {
	Kind, Addr string
	// Width is how many messages or calls are in flight.
	Size, Width  int
	Spin, Length time.Duration
	// Kernel means the ibv provider, in the guest.
	Kernel bool
	// Local means the default provider, and so shared memory.
	Local bool
	// Network is that of package net for a stream, or empty for ours.
	Network   string
	Unbatched bool
	Resume    bool
	// These are for -scale.
	Idle, ReadThreshold int
	NoHeartbeat, Flood  bool

	// program plays both ends. Empty means this one.
	program string
}

// outcome is what a client reports.
type outcome struct {
	PerSecond float64
	// These are for -scale.
	P99                      time.Duration
	Connect                  time.Duration
	BytesEach, CPU           float64
	Goroutines, LockedKiBAll int
}

// ends are the two programs of a kind of job. The server returns its address.
type ends struct {
	serve func(job) (string, error)
	drive func(job) (outcome, error)
}

var kinds = map[string]ends{
	"echo":        {serveEcho, driveEcho},
	"bulk":        {serveSink, driveBulk},
	"flood":       {serveFlood, driveFlood},
	"stream-echo": {serveStream, driveStreamEcho},
	"stream-bulk": {serveStream, driveStreamBulk},
	"idle":        {serveEcho, driveIdle},
	"connect":     {serveEcho, driveConnect},
	"connect-tcp": {serveTCP, driveConnectTCP},
	"batched-tcp": {serveBatchedTCP, driveBatchedTCP},
	"poller":      {servePoller, drivePoller},
	"overhead":    {serveNothing, driveOverhead},
	"rpc":         {serveRPC, driveRPC},
	"grpc":        {serveGRPC, driveGRPC},
	"grpc-tcp":    {serveGRPCOverTCP, driveGRPCOverTCP},
}

func play(encoded string) error {
	var j job
	if err := json.Unmarshal([]byte(encoded), &j); err != nil {
		return err
	}
	if dir := os.Getenv(profileVariable); dir != "" {
		side := map[bool]string{true: "server", false: "client"}[j.Addr == ""]
		file, err := os.Create(fmt.Sprintf("%s/%s-%s.prof", dir, j.Kind, side))
		if err == nil {
			err = pprof.StartCPUProfile(file)
		}
		if err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	if j.Addr != "" {
		got, err := kinds[j.Kind].drive(j)
		if err != nil {
			return err
		}
		if maps, _ := os.ReadFile("/proc/self/maps"); j.Kind != "idle" && j.Local != strings.Contains(string(maps), "memfd:rdmareactor") {
			return errors.New("the messages did not take the path that the row is meant to measure")
		}
		return json.NewEncoder(os.Stdout).Encode(got)
	}
	addr, err := kinds[j.Kind].serve(j)
	if err != nil {
		return err
	}
	fmt.Println(addr)
	// The server lasts as long as its parent keeps this open.
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func (j job) command(ctx context.Context) *exec.Cmd {
	encoded, _ := json.Marshal(j)
	cmd := exec.CommandContext(ctx, cmp.Or(j.program, "/proc/self/exe"))
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+string(encoded)), os.Stderr
	return cmd
}

// run starts the job's server and client.
func (j job) run(ctx context.Context, length time.Duration) (got outcome, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*length+roundPatience)
	defer cancel()
	j.Length = length
	server := j.command(ctx)
	lifeline, inErr := server.StdinPipe()
	output, outErr := server.StdoutPipe()
	if err := errors.Join(inErr, outErr, server.Start()); err != nil {
		return got, err
	}
	defer func() { err = errors.Join(err, lifeline.Close(), server.Wait()) }()
	line, err := bufio.NewReader(output).ReadString('\n')
	if err != nil {
		return got, fmt.Errorf("the %s server did not start: %w", j.Kind, err)
	}
	j.Addr = strings.TrimSpace(line)
	report, err := j.command(ctx).Output()
	if err != nil {
		return got, fmt.Errorf("the %s client failed: %w", j.Kind, err)
	}
	return got, json.Unmarshal(report, &got)
}

func pair(j job) contender {
	return func(ctx context.Context, length time.Duration) (float64, error) {
		got, err := j.run(ctx, length)
		return got.PerSecond, err
	}
}
