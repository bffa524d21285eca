package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// silenceLimit ends a run whose server is alive but does not echo.
	silenceLimit = time.Minute
	// cleanupLimit is how long a run that has failed tries to close gracefully.
	cleanupLimit = time.Second
	tick         = 200 * time.Millisecond
)

var (
	errServerClosed = errors.New("the server closed the connection")
	errUnasked      = errors.New("wrong echo: the server sent a message that it was not sent")
)

// session is a client's connections. It ends at a signal or the first failure.
type session struct {
	reactor     *reactor.Reactor
	addr        string
	dialTimeout time.Duration
	resume      time.Duration

	ctx                            context.Context
	fail                           context.CancelCauseFunc
	signals                        context.Context
	closing                        atomic.Bool
	warnOfFallback, warnOfNoResume sync.Once

	mu    sync.Mutex
	conns []*conn.Conn
}

func newSession(signals context.Context, r *reactor.Reactor, addr string, dialTimeout time.Duration) *session {
	s := &session{reactor: r, addr: addr, dialTimeout: dialTimeout, signals: signals}
	s.ctx, s.fail = context.WithCancelCause(signals)
	return s
}

// dial adds a connection, whose loss fails the session. It retries until the
// server is up or the timeout passes.
func (s *session) dial(cfg conn.Config) (*conn.Conn, error) {
	cfg.OnPeerClose = func(c *conn.Conn) {
		if !s.closing.Load() {
			s.fail(errServerClosed)
		}
		_ = c.Close()
	}
	cfg.OnClose = func(_ *conn.Conn, err error) {
		if err != nil {
			s.fail(err)
		}
	}
	cfg.Resume = s.resume
	cfg.OnResume = func(c *conn.Conn, b conn.Break) {
		// A callback must not wait for standard error.
		go fmt.Fprintf(os.Stderr, "resumed on %v after %v: %v\n", c.Info().Remote, b.Duration.Round(time.Millisecond), b.Cause)
	}
	ctx, cancel := context.WithTimeout(s.ctx, s.dialTimeout)
	defer cancel()
	c, err := conn.Dial(ctx, s.reactor, s.addr, cfg)
	if err != nil {
		return nil, err
	}
	if c.Info().Fallback != nil {
		s.warnOfFallback.Do(func() { cli.WarnOfFallback(c.Info()) })
	}
	if s.resume > 0 && !c.Info().Resumable {
		s.warnOfNoResume.Do(func() {
			fmt.Fprintln(os.Stderr, "warning: the server was not given -resume, so a broken link will end the connection")
		})
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns = append(s.conns, c)
	return c, nil
}

// await waits for done. At each tick it asks how many echoes have come, and
// whether any is owed.
func (s *session) await(done <-chan struct{}, poll func() (echoed int64, owed bool)) error {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var (
		before  int64
		silence time.Duration
	)
	for {
		select {
		case <-done:
			return nil
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		case <-ticker.C:
		}
		echoed, owed := poll()
		if echoed != before || !owed {
			before, silence = echoed, 0
		} else {
			silence += tick
			if silence-s.resume >= silenceLimit {
				s.fail(fmt.Errorf("no echo for %v; is %s an echo server?", silence, s.addr))
			}
		}
	}
}

// finish holds the connections, unless a signal cuts that short, and then closes
// them. Nil means that both sides delivered every message.
func (s *session) finish(hold time.Duration) error {
	select {
	case <-time.After(hold):
	case <-s.ctx.Done():
		err := context.Cause(s.ctx)
		if s.signals.Err() == nil && hold > 0 {
			return fmt.Errorf("while holding: %w", err)
		}
	}
	s.close()
	for _, c := range s.conns {
		<-c.Done() // within conn.Config.CloseTimeout
		err := c.Err()
		if err != nil {
			return fmt.Errorf("while closing: %w", err)
		}
	}
	err := context.Cause(s.ctx)
	if errors.Is(err, errUnasked) {
		return err
	}
	return nil
}

// cleanup gives the connections that are left a moment to close.
func (s *session) cleanup() {
	s.fail(nil)
	s.close()
	limit := time.After(cleanupLimit)
	for _, c := range s.conns {
		select {
		case <-c.Done():
		case <-limit:
			return
		}
	}
}

func (s *session) close() {
	s.closing.Store(true)
	for _, c := range s.conns {
		_ = c.Close()
	}
}
