// Package secure is a path that sends each frame of its owner as a TLS record inside
// a frame of the path beneath. A frame's kind and the FinAck flag travel in the
// record, so nobody else can end a direction or confirm its end. Everything here is
// for the loop alone, unless a comment says otherwise.
package secure

import (
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

const (
	// A record's plain text starts with a kind and the length of the body.
	innerHeader = 3
	// overhead covers that and the 22 bytes of TLS 1.3, with room for a key update.
	overhead      = 64
	maxRecordText = 16 << 10
	// kindFinAck is the kind of the record that stands for the flag.
	kindFinAck wire.Kind = 0x80
)

// FrameBody returns the largest body of the owner's frames, given that of the path's.
func FrameBody(under int) int { return min(under-overhead, maxRecordText-innerHeader) }

// Config describes one end.
type Config struct {
	TLS     *tls.Config
	Dialled bool
	Loop    *loop.Loop
	Buffers *bulk.Cache
	// FrameBody is that of the path beneath.
	FrameBody     int
	Local, Remote netip.AddrPort
}

// Path implements path.Path, and takes the events of the path beneath.
type Path struct {
	cfg    Config
	under  path.Path
	events path.Events
	conn   *tls.Conn
	pipe   pipe
	handshake

	// unsent is the handshake's bytes, until the path takes them.
	unsent []byte
	// early holds the frames that come before the owner is ready. spent holds those
	// that were ours, since a path takes no Release while it hands over a frame.
	early fifo.Queue[path.Frame]
	spent []path.Buffer
	// text is where the owner writes a frame, and outer the reservation beneath. The
	// plain text stays out of that, because a ring is visible to the other process.
	text  *bulk.Buffer
	outer []byte

	peerStatus                       path.Status
	opened, owesFinAck, sentFinAck   bool
	gotFinAck, usedSinceTick, broken bool
}

// New returns a path that starts its handshake at the first Flush.
func New(cfg Config, under path.Path) *Path {
	p := &Path{cfg: cfg, under: under, pipe: pipe{local: cfg.Local, remote: cfg.Remote}}
	if cfg.Dialled {
		p.conn = tls.Client(&p.pipe, cfg.TLS)
	} else {
		p.conn = tls.Server(&p.pipe, cfg.TLS)
	}
	return p
}

// Notify names the owner.
func (p *Path) Notify(events path.Events) { p.events = events }

// Open lets the owner's frames flow, after the handshake.
func (p *Path) Open() {
	for p.opened = true; p.early.Len() > 0; {
		f := p.early.Pop()
		err := p.pass(&f)
		if err != nil {
			p.events.Failed(cause.Protocol(err))
		}
	}
	p.events.Writable()
}

// Writable implements path.Events.
func (p *Path) Writable() { p.events.Writable() }

// Failed implements path.Events.
func (p *Path) Failed(cause error) { p.events.Failed(cause) }

// Reserve implements path.Path.
func (p *Path) Reserve(size int) []byte {
	if !p.opened || !p.sendOwn() {
		return nil
	}
	most := FrameBody(p.cfg.FrameBody)
	size = min(size, most)
	p.outer = p.under.Reserve(size + overhead)
	if p.outer == nil {
		return nil
	}
	p.usedSinceTick = true
	if p.text == nil {
		p.text = p.cfg.Buffers.Get(innerHeader + most)
	}
	return p.text.Bytes[innerHeader : innerHeader : innerHeader+size]
}

// Commit implements path.Path.
func (p *Path) Commit(kind wire.Kind, body []byte) {
	p.seal(kind, p.text.Bytes[:innerHeader+len(body)])
}

// Send implements path.Path.
func (p *Path) Send(kind wire.Kind, body []byte) bool {
	text := p.Reserve(len(body))
	if text != nil {
		p.Commit(kind, append(text, body...))
	}
	return text != nil
}

// seal fills in the header of text, and sends it in the reserved frame.
func (p *Path) seal(kind wire.Kind, text []byte) {
	text[0] = byte(kind)
	binary.BigEndian.PutUint16(text[1:], uint16(len(text)-innerHeader))
	p.pipe.out = p.outer
	_, err := p.conn.Write(text)
	record := p.pipe.out
	p.pipe.out = nil
	if err == nil && len(record) > cap(p.outer) {
		err = errors.New("a record does not fit its frame")
	}
	if err != nil {
		p.failure = tlsError(err)
		p.Cancel()
		return
	}
	p.outer = nil
	p.under.Commit(wire.More, record)
}

// Cancel implements path.Path.
func (p *Path) Cancel() {
	p.outer = nil
	p.under.Cancel()
}

// sendOwn sends what must precede the owner's next frame, and reports whether it has.
func (p *Path) sendOwn() bool { return (p.unsent == nil && !p.owesFinAck) || p.sendOwed() }

func (p *Path) sendOwed() bool {
	for len(p.unsent) > 0 {
		body := p.under.Reserve(min(len(p.unsent), p.cfg.FrameBody))
		if body == nil {
			return false
		}
		n := min(len(p.unsent), cap(body))
		p.under.Commit(wire.More, append(body, p.unsent[:n]...))
		p.unsent = p.unsent[n:]
	}
	p.unsent = nil
	if p.owesFinAck {
		p.outer = p.under.Reserve(overhead)
		if p.outer == nil {
			return false
		}
		p.owesFinAck, p.sentFinAck = false, true
		p.seal(kindFinAck, make([]byte, innerHeader))
	}
	return true
}

// Announce implements path.Path.
func (p *Path) Announce(status path.Status) {
	p.owesFinAck = status.Flags&wire.FinAck != 0 && !p.sentFinAck
	status.Flags &^= wire.FinAck
	p.under.Announce(status)
}

// Flush implements path.Path.
func (p *Path) Flush(hints path.Hints) (idle bool) {
	p.advanceHandshake()
	if len(p.spent) > 0 {
		p.releaseSpent()
	}
	sent := p.outer == nil && p.sendOwn()
	idle = p.under.Flush(hints) && sent
	if p.opened && p.failure != nil {
		p.events.Failed(p.failure)
	}
	return idle
}

func (p *Path) releaseSpent() {
	for _, buffer := range p.spent {
		p.under.Release(buffer)
	}
	clear(p.spent)
	p.spent = p.spent[:0]
}

// Release implements path.Path.
func (p *Path) Release(buffer path.Buffer) { p.under.Release(buffer) }

// Tick implements path.Path.
func (p *Path) Tick(elapsed time.Duration) (alive bool, err error) {
	if p.text != nil && p.outer == nil && !p.usedSinceTick {
		p.cfg.Buffers.Put(p.text)
		p.text = nil
	}
	p.usedSinceTick = false
	if p.failure != nil {
		p.sinceFailure += elapsed
		if p.sinceFailure >= alertTime {
			p.events.Failed(p.failure)
		}
	}
	return p.under.Tick(elapsed)
}

// Frame implements path.Events.
func (p *Path) Frame(f *path.Frame) error {
	p.peerStatus = f.Status
	if f.Kind.IsData() && !p.opened {
		f.Alone = false
		p.early.Push(*f)
		f.Kind, f.Body, f.Buffer = wire.Reply, nil, path.Buffer{}
	}
	return p.pass(f)
}

func (p *Path) pass(f *path.Frame) error {
	if f.Kind.IsData() {
		err := p.decrypt(f)
		if err != nil || f.Kind == kindFinAck {
			p.spent = append(p.spent, f.Buffer)
			f.Kind, f.Body, f.Buffer = wire.Reply, nil, path.Buffer{}
		}
		if err != nil {
			p.broken = true
			return tlsError(err)
		}
	}
	f.Status = p.peerStatus
	f.Status.Flags &^= wire.FinAck
	if p.gotFinAck {
		f.Status.Flags |= wire.FinAck
	}
	return p.events.Frame(f)
}

var errRecord = errors.New("a frame does not hold exactly one record")

// decrypt replaces a frame's kind and body, in the frame's own memory.
func (p *Path) decrypt(f *path.Frame) error {
	if p.broken || f.Kind != wire.More {
		return errRecord
	}
	// Read takes in the whole record before it gives out any of it.
	p.pipe.in = f.Body
	n, err := p.conn.Read(f.Body)
	whole := len(p.pipe.in) == 0
	// An alert that Read has written is dropped, since the connection is about to be.
	p.pipe.in, p.pipe.out = nil, nil
	text := f.Body[:n]
	switch {
	case err != nil && !errors.Is(err, errWouldBlock):
		return err
	case !whole || n < innerHeader || int(binary.BigEndian.Uint16(text[1:])) != n-innerHeader:
		return errRecord
	default:
		f.Kind, f.Body = wire.Kind(text[0]), text[innerHeader:]
	}
	if f.Kind == kindFinAck {
		p.gotFinAck = true
	} else if f.Kind < wire.Packed || !f.Kind.IsData() {
		return fmt.Errorf("unknown kind %d in a record", f.Kind)
	}
	return nil
}

// Close gives back what the path holds, once the one beneath is gone.
func (p *Path) Close() {
	for p.early.Len() > 0 {
		p.under.Release(p.early.Pop().Buffer)
	}
	p.releaseSpent()
	if p.text != nil {
		p.cfg.Buffers.Put(p.text)
		p.text = nil
	}
}

func tlsError(err error) error { return fmt.Errorf("%w: %w", cause.ErrTLS, err) }
