package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// outbox is the backlog: what the application has handed over and the loop has
// not taken. Conn.mu guards it.
type outbox struct {
	items fifo.Queue[item]
	// backlog also counts what the loop has taken and not finished with.
	backlog int
	full    bool
	// room, if not nil, is closed when Send is worth trying again.
	room chan struct{}
	// packRoom is the size of a chunk, and zero where messages are not packed.
	packRoom int
	openLink *link
	// spare is a chunk that a busy connection keeps, to stay off the cache's lock.
	spare *bulk.Buffer
	// expected means that the loop will come to the items without being woken.
	expected bool
}

// item is a chunk of small messages, in the form of one frame's body, or an op.
type item struct {
	chunk    *bulk.Buffer
	messages int
	op       *op
}

// Send copies a message into the backlog, and never waits. It takes the whole
// message whenever the backlog is below Config.MaxBacklog, and otherwise returns
// ErrBacklogFull. An accepted connection delivers only while that is so, which
// means that OnMessage can always answer with one message.
func (c *Conn) Send(message []byte) error {
	c.mu.Lock()
	if err := c.admit(len(message)); err != nil {
		c.mu.Unlock()
		return err
	}
	size := wire.RecordOverhead + len(message)
	if size > c.packRoom {
		c.mu.Unlock()
		return c.Post(Op{Kind: OpSend, Header: message})
	}
	if c.items.Len() == 0 || c.items.Back().chunk == nil || len(c.items.Back().chunk.Bytes)+size > c.packRoom {
		chunk := c.spare
		if c.spare = nil; chunk == nil {
			chunk = c.home.buffers.Get(c.packRoom)
		}
		chunk.Bytes = chunk.Bytes[:0]
		c.items.Push(item{chunk: chunk})
	}
	last := c.items.Back()
	last.chunk.Bytes = wire.AppendRecord(last.chunk.Bytes, message)
	last.messages++
	c.stats.MessagesSent++
	c.stats.BytesSent += uint64(len(message))
	c.stats.BytesCopied += uint64(len(message))
	c.charge(size)
	c.unlockWithItems()
	return nil
}

func (c *Conn) unlockWithItems() {
	if c.expected {
		c.mu.Unlock()
	} else {
		c.unlockAndWake()
	}
}

// SendWait is Send, but waits while the backlog is full.
func (c *Conn) SendWait(ctx context.Context, message []byte) error {
	return c.whenRoom(ctx, func() error { return c.Send(message) })
}

func (c *Conn) whenRoom(ctx context.Context, try func() error) error {
	for {
		if err := try(); !errors.Is(err, ErrBacklogFull) {
			return err
		}
		c.mu.Lock()
		if c.room == nil && c.full && c.refusal == nil {
			c.room = make(chan struct{})
		}
		room := c.room
		c.mu.Unlock()
		if room != nil {
			if err := c.home.loop.Await(ctx, room); err != nil {
				return err
			}
		}
	}
}

func (c *Conn) admit(messageSize int) error {
	switch {
	case c.refusal != nil:
		return c.refusal
	case messageSize > c.info.MaxMessageSize:
		return fmt.Errorf("%w: %d bytes, and this connection takes %d; split it, or raise MaxMessageSize at both ends (to 64 MiB at most)",
			ErrMessageSize, messageSize, c.info.MaxMessageSize)
	case c.full:
		return ErrBacklogFull
	}
	return nil
}

func (c *Conn) charge(size int) {
	if c.backlog += size; c.backlog >= c.cfg.MaxBacklog {
		c.full = true
		if c.dialer == nil {
			c.holds.Or(heldByBacklog)
		}
	}
}

// refuse makes sending fail from now on.
func (c *Conn) refuse(why error) {
	c.refusal = why
	c.wakeSenders()
}

func (c *Conn) wakeSenders() {
	if c.room != nil {
		close(c.room)
		c.room = nil
		c.home.loop.Yield()
	}
}

// settleBacklog credits the outbox with what the link has finished.
func (l *link) settleBacklog() {
	if l.freed == 0 {
		return
	}
	c := l.conn
	c.mu.Lock()
	c.backlog -= l.freed
	l.freed = 0
	if c.spare == nil {
		c.spare, l.spent = l.spent, nil
	}
	eased := c.full && c.backlog < c.cfg.MaxBacklog
	if eased {
		c.full = false
		c.holds.And(^heldByBacklog)
		c.wakeSenders()
	}
	c.mu.Unlock()
	if eased {
		l.work.Schedule()
		l.offerRoom()
	}
}

// offerRoom lets OnMessage and OnWritable go first in turn. Either can fill the
// backlog again, which on an accepted connection shuts the other out.
func (l *link) offerRoom() {
	c := l.conn
	if l.deliversFirst = !l.deliversFirst; l.deliversFirst && l.sending {
		l.deliver()
	}
	c.mu.Lock()
	writable := c.refusal == nil && !c.full
	c.mu.Unlock()
	if writable {
		c.call(c.cfg.OnWritable)
	}
}

// keepChunk holds on to a chunk that has been posted, for the next Send.
func (l *link) keepChunk(chunk *bulk.Buffer) {
	if l.spent != nil {
		l.home.buffers.Put(l.spent)
	}
	l.spent, l.keepsChunks = chunk, true
}

// returnChunks gives back what keepChunk kept.
func (l *link) returnChunks() {
	if !l.keepsChunks {
		return
	}
	c := l.conn
	c.mu.Lock()
	kept := [...]*bulk.Buffer{c.spare, l.spent}
	c.spare, l.spent, l.keepsChunks = nil, nil, false
	c.mu.Unlock()
	for _, chunk := range kept {
		if chunk != nil {
			l.home.buffers.Put(chunk)
		}
	}
}
