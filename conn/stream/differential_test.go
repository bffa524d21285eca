//go:build linux

package stream_test

import (
	"bufio"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

var scripts = flag.Int("scripts", testbed.Scale(16, 4), "the number of seeded scripts that run on package net and on streams")

// childVariable makes the test binary the end of a script that exits. It holds the
// transport, the seed and the address.
const childVariable = "RDMAREACTOR_TEST_SCRIPT"

// tcpPatience is how long a script may stand still on TCP before it counts as a deadlock.
const tcpPatience = 3 * time.Second

type action int

const (
	doWrite action = iota
	doRead
	doReadSlowly
	doReadEOF
	doCloseWrite
	doClose
	// doAwaitExit waits until the other process has ended.
	doAwaitExit
)

type step struct {
	action action
	size   int
}

// script is what two processes do with one connection. The child exits behind its Close.
type script struct {
	child, parent            []step
	childListens, shareRings bool
}

func newScript(seed int) script {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	s := script{childListens: seed%2 == 1, shareRings: random.IntN(2) == 0}
	largest := testbed.Scale(3<<20, 600<<10)
	size := func() int { return 1 + random.IntN(largest>>(4*max(0, random.IntN(7)-2))) }
	read := func(n int) step { return step{doRead + action(random.IntN(2)), n} }
	send := func(from, to *[]step) {
		n := size()
		*from, *to = append(*from, step{doWrite, n}), append(*to, read(n))
	}
	for range random.IntN(5) {
		switch random.IntN(3) {
		case 0:
			send(&s.child, &s.parent)
		case 1:
			send(&s.parent, &s.child)
		default:
			// Both write before either reads.
			up, down := size(), size()
			s.child = append(s.child, step{doWrite, up}, read(down))
			s.parent = append(s.parent, step{doWrite, down}, read(up))
		}
	}
	last := size()
	switch random.IntN(4) {
	case 0:
		s.child = append(s.child, step{doWrite, last}, step{action: doCloseWrite})
		s.parent = append(s.parent, read(last), step{action: doReadEOF})
		send(&s.parent, &s.child)
		s.parent = append(s.parent, step{action: doClose})
		s.child = append(s.child, step{action: doReadEOF}, step{action: doClose})
		return s
	case 1:
		s.parent, s.child = append(s.parent, step{action: doCloseWrite}), append(s.child, step{action: doReadEOF})
	}
	s.child = append(s.child, step{doWrite, last}, step{action: doClose})
	if random.IntN(3) > 0 {
		s.parent = append(s.parent, step{action: doAwaitExit})
	}
	s.parent = append(s.parent, read(last), step{action: doReadEOF}, step{action: doClose})
	return s
}

// player runs one end's steps. The bytes of each direction follow from their position.
type player struct {
	c         net.Conn
	patience  time.Duration
	random    *rand.Rand
	out, in   io.Reader
	awaitExit func() error
}

func newPlayer(c net.Conn, seed int, isChild bool, patience time.Duration) *player {
	p := &player{c: c, patience: patience, random: rand.New(rand.NewPCG(uint64(seed), 1))}
	p.out, p.in = rand.NewChaCha8([32]byte{byte(seed), 0}), rand.NewChaCha8([32]byte{byte(seed), 1})
	if isChild {
		p.out, p.in = p.in, p.out
	}
	return p
}

func (p *player) play(steps []step) error {
	for i, s := range steps {
		err := errors.Join(p.c.SetDeadline(time.Now().Add(p.patience)), p.do(s))
		if err != nil {
			return fmt.Errorf("step %d of %v: %w", i, steps, err)
		}
	}
	return nil
}

func (p *player) do(s step) error {
	switch s.action {
	case doWrite:
		return p.write(s.size)
	case doRead:
		return p.read(s.size)
	case doReadSlowly:
		const parts = 8
		for i := range parts {
			time.Sleep(5 * time.Millisecond)
			err := p.read((s.size + i) / parts)
			if err != nil {
				return err
			}
		}
		return nil
	case doReadEOF:
		return readToEnd(p.c, nil)
	case doCloseWrite:
		return p.c.(interface{ CloseWrite() error }).CloseWrite()
	case doClose:
		return p.c.Close()
	default:
		return p.awaitExit()
	}
}

func (p *player) write(size int) error {
	rest := make([]byte, size)
	_, err := io.ReadFull(p.out, rest)
	for len(rest) > 0 && err == nil {
		n := min(len(rest), 1+p.random.IntN(1<<p.random.IntN(22)))
		err = write(p.c, rest[:n])
		rest = rest[n:]
	}
	return err
}

func (p *player) read(size int) error {
	got, want := make([]byte, size), make([]byte, size)
	_, _ = io.ReadFull(p.in, want)
	_, err := io.ReadFull(p.c, got)
	if err == nil && !bytes.Equal(got, want) {
		return errors.New("read other bytes than were written")
	}
	return err
}

// transport is package net or package stream.
type transport struct {
	listen   func(addr string) (net.Listener, error)
	dial     func(network, addr string) (net.Conn, error)
	patience time.Duration
}

func overTCP() transport {
	return transport{func(addr string) (net.Listener, error) { return net.Listen("tcp", addr) }, net.Dial, tcpPatience}
}

func overStreams(r *reactor.Reactor) transport {
	listen := func(addr string) (net.Listener, error) { return stream.Listen(r, addr, stream.Config{}) }
	return transport{listen, stream.Dialer{Reactor: r}.Dial, testenv.Patience}
}

func (s script) reactorConfig() reactor.Config {
	cfg := reactor.Config{Provider: testenv.Provider()}
	if s.shareRings {
		cfg.SharedMemory = reactor.SharedMemoryOn
	}
	return cfg
}

func TestMain(m *testing.M) {
	role := os.Getenv(childVariable)
	if role == "" {
		// The parallel subtests wait for timeouts, but the guest has no processor to spare.
		_ = flag.Set("test.parallel", strconv.Itoa(testbed.Scale(6, 2)))
		m.Run()
		return
	}
	err := playChild(role)
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

func playChild(role string) error {
	var (
		name, addr string
		seed       int
	)
	_, err := fmt.Sscan(role, &name, &seed, &addr)
	if err != nil {
		return err
	}
	s, over := newScript(seed), overTCP()
	if name == "stream" {
		r, err := reactor.New(s.reactorConfig())
		if err != nil {
			return err
		}
		over = overStreams(r)
	}
	c, err := connectChild(over, s.childListens, addr)
	if err != nil {
		return err
	}
	return newPlayer(c, seed, true, over.patience).play(s.child)
}

func connectChild(over transport, listens bool, addr string) (net.Conn, error) {
	if !listens {
		return over.dial("tcp", addr)
	}
	ln, err := over.listen(addr)
	if err != nil {
		return nil, err
	}
	fmt.Println(ln.Addr())
	return ln.Accept()
}

// playScript returns what went wrong at either end.
func playScript(t *testing.T, name string, over transport, seed int) error {
	t.Helper()
	s, addr := newScript(seed), testenv.HostPort(0)
	var ln net.Listener
	if !s.childListens {
		var err error
		ln, err = over.listen(addr)
		testbed.Must(t, err)
		defer ln.Close()
		addr = ln.Addr().String()
	}
	var complaints strings.Builder
	child := exec.CommandContext(testbed.Context(t), os.Args[0])
	child.Env = append(os.Environ(), fmt.Sprintf("%s=%s %d %s", childVariable, name, seed, addr), "GORACE=atexit_sleep_ms=0")
	child.Stderr = &complaints
	output, err := child.StdoutPipe()
	testbed.Must(t, errors.Join(err, child.Start()))

	var c net.Conn
	if s.childListens {
		addr, _ = bufio.NewReader(output).ReadString('\n')
		c, err = over.dial("tcp", strings.TrimSpace(addr))
	} else {
		c, err = ln.Accept()
	}
	testbed.Must(t, err)
	defer c.Close()
	p := newPlayer(c, seed, false, over.patience)
	p.awaitExit = sync.OnceValue(child.Wait)
	err = p.play(s.parent)
	if p.awaitExit() != nil {
		err = errors.Join(err, fmt.Errorf("the child: %s", &complaints))
	}
	return err
}

func TestScriptsThatWorkOnTCPWorkOnStreams(t *testing.T) {
	var compared atomic.Int32
	t.Cleanup(func() {
		if int(compared.Load()) <= *scripts/2 {
			t.Errorf("only %d of %d scripts finished on TCP", compared.Load(), *scripts)
		}
	})
	for seed := range *scripts {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			// A script that deadlocks on TCP fits in our buffers all the same.
			r := testbed.Reactor(t, newScript(seed).reactorConfig())
			testbed.Must(t, playScript(t, "stream", overStreams(r), seed))
			err := playScript(t, "tcp", overTCP(), seed)
			if err == nil {
				compared.Add(1)
			} else if !strings.Contains(err.Error(), os.ErrDeadlineExceeded.Error()) {
				t.Errorf("TCP differs: %v", err)
			}
		})
	}
}
