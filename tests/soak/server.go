//go:build linux

package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// serverVariable makes this program the server, on the address that it holds.
const serverVariable = "RDMAREACTOR_SOAK_SERVER"

// serve echoes until its input ends, so that it cannot outlive its parent.
func serve(addr string) error {
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	if err != nil {
		return err
	}
	echo := func(c *conn.Conn, m conn.Message) { _ = c.Send(m.Bytes()) }
	if _, err := conn.Listen(r, addr, conn.Config{OnMessage: echo}); err != nil {
		return err
	}
	fmt.Println("listening")
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// server is a series of processes on one port.
type server struct {
	addr string
	// claim is bound to the port without listening, so that no other program is
	// given it while the server is dead.
	claim   int
	process *exec.Cmd
	kills   int
}

func newServer() (*server, error) {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	loopback := [4]byte{127, 0, 0, 1}
	err = errors.Join(
		syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1),
		syscall.Bind(fd, &syscall.SockaddrInet4{Addr: loopback}))
	bound, nameErr := syscall.Getsockname(fd)
	if err = errors.Join(err, nameErr); err != nil {
		return nil, errors.Join(err, syscall.Close(fd))
	}
	port := uint16(bound.(*syscall.SockaddrInet4).Port)
	return &server{addr: netip.AddrPortFrom(netip.AddrFrom4(loopback), port).String(), claim: fd}, nil
}

func (s *server) start() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self)
	cmd.Env, cmd.Stderr = append(os.Environ(), serverVariable+"="+s.addr), os.Stderr
	if _, err := cmd.StdinPipe(); err != nil {
		return err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	s.process = cmd
	defer time.AfterFunc(patience, func() { _ = cmd.Process.Kill() }).Stop()
	if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
		return fmt.Errorf("the server did not start listening: %w", err)
	}
	return nil
}

// kill fails if the server had ended by itself.
func (s *server) kill() error {
	cmd := s.process
	s.process = nil
	s.kills++
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
	if cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		return fmt.Errorf("the server ended before it was killed: %v", cmd.ProcessState)
	}
	return nil
}

func (s *server) close() {
	if s.process != nil {
		_ = s.kill()
	}
	_ = syscall.Close(s.claim)
}
