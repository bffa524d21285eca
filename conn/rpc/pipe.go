package rpc

import (
	"fmt"
	"runtime"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// pipe is where the goroutines at one end of a stream wait for the multiplexer.
type pipe struct {
	host host
	flow *mux.Call
	// reading and readerTurn are for the receiving goroutine alone, and writerTurn for the other.
	reading                mux.Chunk
	readerTurn, writerTurn turn

	// mu is the lock of the client or the serverConn, and guards the rest.
	mu *sync.Mutex
	// transport is nil until the call has a connection.
	transport *transport
	maxSend   int
	// sending means that a message waits for its turns, and sendClosed that none may follow.
	sending, sendClosed bool
	// sent and received tell whether there has been a message.
	sent, received bool
	// recvErr follows the last message.
	recvErr, sendErr   error
	readable, writable condition
}

// turn counts the bytes that a goroutine has moved since it last yielded. One that always
// finds a message, or room for one, would keep its processor for 10 ms at a time from the
// loop and from other calls.
type turn int

const bytesPerTurn = 512 << 10

func (t *turn) spend(bytes int) {
	if bytes < bytesPerTurn-int(*t) {
		*t += turn(bytes)
		return
	}
	*t = 0
	runtime.Gosched()
}

// condition is a sync.Cond that knows whether a goroutine waits.
type condition struct {
	cond    sync.Cond
	waiting bool
}

func (c *condition) wait() {
	c.waiting = true
	c.cond.Wait()
}

func (p *pipe) init(h host, mu *sync.Mutex, flow *mux.Call) {
	p.host, p.mu, p.flow = h, mu, flow
	p.readable.cond.L, p.writable.cond.L = mu, mu
}

func (p *pipe) wakeLocked(c *condition) {
	if c.waiting {
		c.waiting = false
		c.cond.Broadcast()
		p.host.Loop().Yield()
	}
}

// send returns when the message has left, so it needs no copy.
func (p *pipe) send(message []byte) error {
	if len(message) > p.maxSend {
		return fmt.Errorf("%w: the message has %d bytes, and the peer takes %d", conn.ErrMessageSize, len(message), p.maxSend)
	}
	p.writerTurn.spend(len(message))
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sendClosed {
		return errSendClosed
	}
	if p.sendErr != nil {
		return p.sendErr
	}
	m := &p.transport.mux
	p.sent = true
	if m.Send(p.flow, &mux.Message{Kind: wire.KindData, Body: message}) {
		return nil
	}
	for p.sending = true; p.sending && p.sendErr == nil; {
		p.writable.wait()
	}
	m.Resumed(p.flow)
	if p.sending {
		return p.sendErr
	}
	return nil
}

func (p *pipe) sentLocked() {
	p.sending = false
	p.wakeLocked(&p.writable)
}

func (p *pipe) recv() ([]byte, error) {
	for {
		message, ok := p.reading.Next()
		if ok {
			p.readerTurn.spend(len(message))
			return message, nil
		}
		err := p.nextChunk()
		if err != nil {
			return nil, err
		}
	}
}

func (p *pipe) nextChunk() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		chunk, ok := p.transport.mux.Read(p.flow)
		switch {
		case ok:
			p.reading = chunk
			return nil
		case p.recvErr != nil:
			return p.recvErr
		}
		p.readable.wait()
	}
}

// storeLocked reports false if there is no room for the message.
func (p *pipe) storeLocked(a *mux.Arrival) bool {
	p.received = true
	p.wakeLocked(&p.readable)
	return p.transport.mux.Store(a)
}

// endLocked ends both directions. What has arrived can still be read.
func (p *pipe) endLocked(recvErr, sendErr error) {
	p.recvErr, p.sendErr = recvErr, sendErr
	if p.sending {
		p.transport.mux.WithdrawData(p.flow)
	}
	p.wakeLocked(&p.readable)
	p.wakeLocked(&p.writable)
}
