package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

const (
	// variants is how many different messages there are. It is prime, so that no
	// power-of-two ring can hand back a stale message that passes for the right one.
	variants = 65521
	dialers  = 64
)

// plan is the traffic that a client sends.
type plan struct {
	messages              int64 // on each connection
	size, conns, inflight int
}

func (p plan) total() int64 { return p.messages * int64(p.conns) }

// load runs a plan. Once started it lives in callbacks, which run one at a time
// and so need no lock; a message costs no allocation and one look at the clock.
type load struct {
	plan
	session *session
	// Every message is a slice of noise, so none has to be built or kept.
	noise  []byte
	start  time.Time
	result result
	echoed atomic.Int64
	done   chan struct{}
}

// flow is one connection's share of a load.
type flow struct {
	*load
	index        int
	sent, echoes int64
	// sentAt is a ring of the times at which the messages in flight left.
	sentAt []time.Duration
}

func runLoad(s *session, p plan) (*result, error) {
	l := &load{plan: p, session: s, noise: make([]byte, p.size+variants), done: make(chan struct{})}
	l.result.plan = p
	_, _ = rand.NewChaCha8([32]byte{}).Read(l.noise)
	bar := newProgress()
	defer bar.clear()

	bar.show("connecting to %s", s.addr)
	err := l.connect()
	if err != nil || p.messages == 0 {
		return &l.result, err
	}
	err = s.reactor.Post(func() {
		l.start = time.Now()
		for _, c := range s.conns {
			c.Value().(*flow).fill(c, time.Since(l.start))
		}
	})
	if err != nil {
		return nil, err
	}
	err = s.await(l.done, func() (int64, bool) {
		echoed := l.echoed.Load()
		bar.count(echoed, p.total())
		return echoed, true
	})
	echoed := l.echoed.Load()
	if echoed < p.total() {
		return nil, fmt.Errorf("after %d of %d echoes: %w", echoed, p.total(), err)
	}
	<-l.done
	return &l.result, nil
}

// connect opens every connection before the clock starts, a few at a time.
func (l *load) connect() error {
	var (
		next atomic.Int64
		all  sync.WaitGroup
	)
	errs := make(chan error, dialers)
	for range min(dialers, l.conns) {
		all.Go(func() {
			for i := int(next.Add(1)); i <= l.conns; i = int(next.Add(1)) {
				err := l.open(i)
				if err != nil {
					errs <- err
					l.session.fail(err)
					return
				}
			}
		})
	}
	all.Wait()
	if l.session.signals.Err() != nil && len(errs) > 0 {
		// This says how far the dial had got.
		return <-errs
	}
	return context.Cause(l.session.ctx)
}

func (l *load) open(index int) error {
	f := &flow{load: l, index: index, sentAt: make([]time.Duration, min(int64(l.inflight), l.messages))}
	_, err := l.session.dial(conn.Config{
		OnOpen:     func(c *conn.Conn) { c.SetValue(f) },
		OnMessage:  f.receive,
		OnWritable: func(c *conn.Conn) { f.fill(c, time.Since(l.start)) },
	})
	return err
}

func (f *flow) message(n int64) []byte {
	return f.noise[(int64(f.index)*7919+n)%variants:][:f.size]
}

// fill sends until the plan's number is in flight, or the backlog is full.
func (f *flow) fill(c *conn.Conn, now time.Duration) {
	for ; f.sent < f.messages && f.sent-f.echoes < int64(f.inflight); f.sent++ {
		err := c.Send(f.message(f.sent))
		if err != nil {
			// OnWritable follows a full backlog, and OnClose names why a connection ended.
			if errors.Is(err, conn.ErrMessageSize) {
				f.session.fail(err)
			}
			return
		}
		f.sentAt[f.sent%int64(len(f.sentAt))] = now
	}
}

func (f *flow) receive(c *conn.Conn, m conn.Message) {
	now := time.Since(f.start)
	if f.echoes == f.sent {
		f.session.fail(errUnasked)
		return
	}
	err := compare(m.Bytes(), f.message(f.echoes))
	if err != nil {
		f.session.fail(fmt.Errorf("connection %d, message %d: %w", f.index, f.echoes+1, err))
		c.Abort()
		return
	}
	f.result.latency.add(now - f.sentAt[f.echoes%int64(len(f.sentAt))])
	f.echoes++
	if f.echoed.Add(1) == f.total() {
		f.result.elapsed = now
		close(f.done)
	}
	f.fill(c, now)
}
