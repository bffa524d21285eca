package valkey

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
)

// receives is how many of the server's commands and Writes can wait for our loop. The
// server's device retries those that find none.
const receives = 1024

// A Valkey server crashes if it comes to a request that has been withdrawn meanwhile. So a
// request outlives a dial that gives up, for requestTime, and is closed once it is answered.
const (
	requestTime  = 2 * time.Minute
	maxAbandoned = 256
)

// connect dials by RDMA, and returns when both ends have offered a buffer.
func (d *Dialer) connect(ctx context.Context, addr string, limit time.Duration, readBuffer, writeBuffer int) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	c, outcome := newConn(readBuffer, writeBuffer), make(chan error, 1)
	under, err := conn.Start(context.WithoutCancel(ctx), d.Reactor, addr, conn.Config{
		Raw: &conn.RawConfig{ReceiveSize: commandSize, ReceiveDepth: receives, Immediate: true},
		OnOpen: func(under *conn.Conn) {
			c.opened(under)
			outcome <- nil
		},
		OnDialError: func(_ *conn.Conn, err *conn.DialError) { outcome <- err },
		OnMessage:   c.received, OnClose: c.ended,
		Source: d.Source, Resolver: d.Resolver, TypeOfService: d.TypeOfService, NoRetry: true, ReadDepth: 1,
		HandshakeTimeout: max(limit, requestTime),
	})
	if err != nil {
		return nil, err
	}
	select {
	case err = <-outcome:
	case <-under.Done():
		err = cmp.Or(under.Err(), errServerClosed)
	case <-ctx.Done():
		state := under.State()
		d.abandon(under, outcome)
		return nil, &conn.DialError{Addr: addr, State: state, Attempts: 1, Cause: under.LastDialError(), Stop: ctx.Err()}
	}
	if err == nil {
		err = c.exchangeBuffers(ctx)
	}
	if err != nil {
		under.Abort()
		return nil, err
	}
	return c, nil
}

// abandon ends a dial: at once, unless its request is with the server.
func (d *Dialer) abandon(under *conn.Conn, outcome <-chan error) {
	waits := d.abandoned.Add(1) <= maxAbandoned && under.State() == fsm.Connecting
	go func() {
		defer d.abandoned.Add(-1)
		if waits {
			select {
			case <-outcome: //nolint:errcheck // Nobody waits for it.
			case <-under.Done():
			}
		}
		under.Abort()
	}()
}

func newConn(readBuffer, writeBuffer int) *Conn {
	c := new(Conn)
	c.reading.changed.L, c.writing.changed.L = &c.mu, &c.mu
	c.in.half, c.out.size = uint64(readBuffer/2), uint64(writeBuffer)
	c.memory = make([]byte, c.out.size+2*c.in.half)
	c.out.bytes, c.in.bytes = c.memory[:c.out.size], c.memory[c.out.size:]
	return c
}

// opened is OnOpen.
func (c *Conn) opened(under *conn.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	info := under.Info()
	c.conn, c.local, c.remote = under, net.TCPAddrFromAddrPort(info.Local), net.TCPAddrFromAddrPort(info.Remote)
	c.timer = time.AfterFunc(keepalivePeriod, c.keepAlive)
	access := conn.LocalWrite
	if !info.Capabilities.Windows {
		access = conn.RemoteWrite
	}
	// Only empty memory and unknown rights are refused.
	c.region, _ = conn.Register(c.memory, access)
}

// expose lets the server write to the inbox: by a window, which serves it alone, if the
// device has them.
func (c *Conn) expose(ctx context.Context) (conn.Descriptor, error) {
	inbox := c.region.Slice(len(c.out.bytes), len(c.in.bytes))
	if !c.conn.Info().Capabilities.Windows {
		return c.conn.Describe(ctx, inbox)
	}
	window, err := c.conn.Lend(ctx, inbox, conn.RemoteWrite)
	if err != nil {
		return conn.Descriptor{}, err
	}
	return window.Descriptor(), nil
}

func (c *Conn) exchangeBuffers(ctx context.Context) error {
	whole, err := c.expose(ctx)
	if err != nil {
		return fmt.Errorf("offer the server a buffer: %w", err)
	}
	defer context.AfterFunc(ctx, c.writing.expire)()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.probe()
	c.sendCommand(newCommand(setClientFeature))
	c.in.whole = whole
	c.offerIfDue()
	for c.out.limit == 0 {
		switch {
		case c.failure != nil:
			return c.failure
		case ctx.Err() != nil:
			return fmt.Errorf("the server offered no buffer, and may not be Valkey: %w", ctx.Err())
		}
		c.writing.changed.Wait()
	}
	return nil
}
