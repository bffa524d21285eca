//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// roleVariable tells a copy of this program what it is.
const roleVariable = "RDMAREACTOR_SOAK_ROLE"

type role string

const (
	survivor role = "survivor"
	busyPeer role = "busy"
	// quietPeer has no clients, so that the survivor can come to rest.
	quietPeer role = "quiet"
	// fabric is the switch of the paired connections.
	fabric role = "fabric"
)

func copyOfSelf(ctx context.Context, r role) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+string(r), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin"), os.Stderr
	return cmd
}

// runInNamespace starts the survivor where cutting loopback harms nobody else.
func runInNamespace(ctx context.Context) error {
	cmd := copyOfSelf(ctx, survivor)
	cmd.Stdout = os.Stdout
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWUSER, Pdeathsig: syscall.SIGKILL,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	return cmd.Run()
}

func run(name string, args ...string) error {
	output, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s %s: %w: %s", name, args, err, output)
	}
	return nil
}

// peer is a series of processes on the same ports.
type peer struct {
	process                       *exec.Cmd
	input                         io.WriteCloser
	kills, drains, cuts, squeezes int
}

func (p *peer) start(r role) error {
	cmd := copyOfSelf(context.Background(), r)
	input, pipeErr := cmd.StdinPipe()
	if pipeErr != nil {
		return pipeErr
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	startErr := cmd.Start()
	if startErr != nil {
		return startErr
	}
	p.process, p.input = cmd, input
	defer time.AfterFunc(patience, func() { _ = cmd.Process.Kill() }).Stop()
	_, readErr := bufio.NewReader(output).ReadString('\n')
	if readErr != nil {
		return fmt.Errorf("the peer did not start listening: %w", readErr)
	}
	return nil
}

// kill fails if the peer had ended by itself, as it does when it finds a fault.
func (p *peer) kill() error {
	p.kills++
	_ = p.process.Process.Kill()
	_ = p.process.Wait()
	state := p.process.ProcessState
	if state.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		return fmt.Errorf("the peer ended before it was killed: %v", state)
	}
	return nil
}

func (p *peer) beginDrain() error {
	p.drains++
	_, err := p.input.Write([]byte{0})
	return err
}

// awaitDrain fails unless the peer ends well, which it does within its patience.
func (p *peer) awaitDrain() error {
	err := p.process.Wait()
	if err != nil {
		return fmt.Errorf("the peer did not drain: %w", err)
	}
	return nil
}

// liveAndDie runs one process. A short life ends while the clients are still connecting.
func (p *peer) liveAndDie(ctx context.Context, random *rand.Rand) error {
	wait := func(longest time.Duration) error { return sleep(ctx, time.Duration(random.Int64N(int64(longest)))) }
	cut := func() error {
		p.cuts++
		return errors.Join(run("tc", "qdisc", "add", "dev", "lo", "root", "pfifo", "limit", "0"), wait(longestCut))
	}
	squeeze := func() error {
		p.squeezes++
		// The queue holds 50 ms, and drops what does not fit.
		return run("tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "40mbit", "burst", "128kb", "limit", "256kb")
	}
	mend := func() error { return run("tc", "qdisc", "delete", "dev", "lo", "root") }
	err := p.start(busyPeer)
	if err != nil {
		return err
	}
	switch random.IntN(7) {
	case 0:
		return errors.Join(wait(longestLife), p.kill(), wait(longestDeath))
	case 1:
		return errors.Join(wait(longestLife), cut(), p.kill(), wait(longestDeath), mend())
	case 2:
		return errors.Join(wait(longestLife), p.beginDrain(), p.awaitDrain(), wait(longestDeath))
	case 3:
		return errors.Join(wait(longestLife), cut(), mend(), wait(longestDeath), p.beginDrain(), p.awaitDrain())
	case 4:
		// The crowd offers far more than the link carries, so the drain would take minutes.
		return errors.Join(wait(longestLife), squeeze(), wait(longestCut), p.beginDrain(), wait(longestCut), mend(), p.awaitDrain())
	case 5:
		return errors.Join(squeeze(), wait(longestLife), mend(), wait(longestLife), p.kill(), wait(longestDeath))
	default:
		return errors.Join(wait(longestLife), cut(), mend(), wait(longestLife), p.kill(), wait(longestDeath))
	}
}
