package simulated

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
)

const deliberatePanic = "a deliberate panic"

// noise is what messages are cut from, each at its own offset.
var noise = func() []byte {
	b := make([]byte, 1<<18)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func (w *world) content(size int) []byte {
	w.messages++
	return noise[w.messages*61%(len(noise)-size):][:size:size]
}

type message struct {
	bytes []byte
	// failed means that its sender was told so, and it need not arrive.
	failed bool
}

// stream is one direction of a connection.
type stream struct {
	sent    []*message
	arrived int
}

func (s *stream) undelivered() (count int) {
	for _, m := range s.sent[s.arrived:] {
		if !m.failed {
			count++
		}
	}
	return count
}

// pair is a connection: what its two ends have in common.
type pair struct {
	// The dialler's come first.
	ends    [2]*session
	streams [2]stream
	opened  time.Time
	// mayFail means that something was done which may rightly end it with an
	// error, and held that an application has kept its peer waiting.
	mayFail, held bool
}

// session is one end of a connection, from OnOpen to OnClose.
type session struct {
	*conn.Conn
	*pair
	name    string
	process *process
	side    int
	raw     bool
	echoes  bool
	// pending counts the operations whose Done has not run.
	pending                     int
	closing, peerClosed, closed bool
	// blocked means that OnWritable is due.
	blocked, failedOps bool
	// paused passes to the handle's next session.
	paused bool
}

func (s *session) open() bool        { return !s.closed }
func (s *session) peer() *session    { return s.ends[1-s.side] }
func (s *session) outgoing() *stream { return &s.streams[s.side] }
func (s *session) incoming() *stream { return &s.streams[1-s.side] }

// observe adds the callbacks that check a connection's life.
func (w *world) observe(d rng, cfg *conn.Config, side int) {
	raw, echoes := cfg.Raw != nil, side == 1 && d.oneIn(2)
	w.anyRaw = w.anyRaw || raw
	cfg.OnOpen = func(c *conn.Conn) {
		w.opened(&session{Conn: c, side: side, raw: raw, echoes: echoes})
		w.actInCallback()
	}
	cfg.OnMessage = func(c *conn.Conn, m conn.Message) {
		w.during(c, "OnMessage", func(s *session) { w.received(s, m) })
	}
	cfg.OnWritable = func(c *conn.Conn) { w.during(c, "OnWritable", func(s *session) { s.blocked = false }) }
	cfg.OnClose = func(c *conn.Conn, err error) { w.during(c, "OnClose", func(s *session) { w.closed(s, err) }) }
	if d.oneIn(3) {
		cfg.OnPeerClose = func(c *conn.Conn) {
			w.during(c, "OnPeerClose", func(s *session) {
				w.note("%s learns that its peer has closed", s.name)
				w.require(!s.peerClosed && s.incoming().undelivered() == 0, "%s: OnPeerClose came twice, or before the last message", s.name)
				s.peerClosed, s.held = true, true
				if w.ending {
					w.close(s)
				}
			})
		}
	}
}

// during runs a check in a callback that only an open connection may get.
func (w *world) during(c *conn.Conn, callback string, check func(*session)) {
	s, _ := c.Value().(*session)
	if s == nil || s.closed {
		w.failf("%s ran on a connection that is not open", callback)
		return
	}
	check(s)
	w.actInCallback()
}

func (w *world) opened(s *session) {
	last, _ := s.Value().(*session)
	if last != nil {
		w.require(last.closed, "%s opened twice without closing", last.name)
		s.paused = last.paused
	}
	info := s.Info()
	dialler := fmt.Sprint([2]netip.AddrPort{info.Local, info.Remote}[s.side], " on ", info.Transport)
	if info.Pairing != nil {
		// Its port is its socket's, which one of rdma_cm may equal.
		dialler += ", paired"
	}
	if w.pairs[dialler] == nil {
		w.pairs[dialler] = &pair{opened: w.fabric.Now()}
	}
	s.pair, s.name = w.pairs[dialler], fmt.Sprint([2]string{"dialler of ", "acceptor of "}[s.side], dialler)
	for _, p := range w.processes {
		if p.Reactor == s.Reactor() {
			s.process = p
		}
	}
	w.require(s.ends[s.side] == nil, "there are two of %s", s.name)
	w.require(s.Err() == nil, "%s is open, but Err says %v", s.name, s.Err())
	s.ends[s.side], w.sessions = s, append(w.sessions, s)
	s.held = s.held || s.paused
	s.SetValue(s)
	w.note("%s opens on %s, from %v to %v", s.name, s.process.name, info.Local, info.Remote)
}

func (w *world) received(s *session, m conn.Message) {
	in := s.incoming()
	for in.arrived < len(in.sent) && in.sent[in.arrived].failed && !bytes.Equal(in.sent[in.arrived].bytes, m.Bytes()) {
		in.arrived++
	}
	if s.peerClosed || in.arrived == len(in.sent) || !bytes.Equal(in.sent[in.arrived].bytes, m.Bytes()) {
		w.failf("%s got %d bytes that are not message %d of %d", s.name, len(m.Bytes()), in.arrived, len(in.sent))
		return
	}
	want := in.sent[in.arrived].bytes
	w.note("%s gets message %d", s.name, in.arrived)
	in.arrived++
	if s.echoes {
		// Without a backlog there is room, and with one delivery would be paused.
		err := w.send(s, want)
		w.require(!errors.Is(err, conn.ErrBacklogFull), "%s could not answer a message: %v", s.name, err)
	}
	if w.retains && !w.ending && w.chance.oneIn(3) {
		w.note("%s retains it", s.name)
		s.held, w.retained = true, append(w.retained, retained{m.Retain(), want})
	}
	if w.panics && !w.ending && w.chance.oneIn(40) {
		w.note("%s panics", s.name)
		s.mayFail = true
		panic(deliberatePanic)
	}
}

func (w *world) closed(s *session, err error) {
	w.note("%s closes: %v", s.name, err)
	s.closed = true
	w.require(errors.Is(s.Err(), err), "%s closed with %v, but Err says %v", s.name, err, s.Err())
	w.require(s.pending == 0, "%s closed with %d operations not done", s.name, s.pending)
	w.require(!errors.Is(err, conn.ErrProtocol), "%s blames its peer: %v", s.name, err)
	switch {
	case s.raw:
	case err == nil:
		in, out := s.incoming().undelivered(), s.outgoing().undelivered()
		w.require(in+out == 0, "%s closed cleanly with %d messages not received and %d not delivered", s.name, in, out)
	case s.held && (errors.Is(err, conn.ErrStalled) || errors.Is(err, conn.ErrCloseTimeout)):
		s.mayFail = true
	default:
		w.require(w.hasCauseToFail(s), "%s failed for no reason: %v", s.name, err)
	}
}

// hasCauseToFail reports whether something may have harmed the connection. A fault can
// show late, in a handshake that it met or an event that was kept back.
func (w *world) hasCauseToFail(s *session) bool {
	peer := s.peer()
	if s.mayFail || peer == nil || s.process.closed || peer.process.closed || w.faulty() {
		return true
	}
	// A peer that has given up may still be tearing down.
	return w.lastFault.After(s.opened.Add(-time.Second)) || s.held && peer.State() == fsm.Flushing
}

func (w *world) send(s *session, content []byte) error {
	err := s.Send(content)
	w.note("%s sends message %d of %d bytes: %v", s.name, len(s.outgoing().sent), len(content), err)
	if w.admitted(s, err) {
		s.outgoing().sent = append(s.outgoing().sent, &message{bytes: content})
	}
	return err
}

// sendWhenRoom waits for room, but not for long.
func (w *world) sendWhenRoom(d rng, s *session) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	_, err := s.Reactor().AfterFunc(oneOf(d, 10*time.Microsecond, 5*time.Millisecond), cancel)
	if err != nil {
		return
	}
	content := w.content(randomSize(d, s))
	err = s.SendWait(ctx, content)
	// The handle may have reconnected meanwhile.
	s = s.Value().(*session)
	w.note("%s has waited to send message %d of %d bytes: %v", s.name, len(s.outgoing().sent), len(content), err)
	if w.admitted(s, err) {
		s.outgoing().sent = append(s.outgoing().sent, &message{bytes: content})
	} else if errors.Is(err, context.Canceled) {
		w.require(errors.Is(w.send(s, content), conn.ErrBacklogFull), "%s was left waiting for room", s.name)
	}
}

// admitted judges the answer to a call that adds to the backlog.
func (w *world) admitted(s *session, err error) bool {
	s.blocked = s.blocked || errors.Is(err, conn.ErrBacklogFull)
	w.require(err != nil || !s.closing && !s.closed, "%s took work after it was closed", s.name)
	return err == nil
}

func (w *world) close(s *session) {
	w.note("%s calls Close", s.name)
	s.closing = true
	_ = s.Close()
}

func (w *world) pause(s *session) {
	w.note("%s pauses", s.name)
	s.held, s.paused = true, true
	s.Pause()
}

func (w *world) resume(s *session) {
	w.note("%s resumes", s.name)
	s.paused = false
	s.Resume()
}

func (w *world) abort(s *session) {
	w.note("%s calls Abort", s.name)
	s.closing, s.mayFail = true, true
	s.Abort()
}

type retained struct {
	*conn.Retained
	want []byte
}

func (w *world) release(i int) {
	r := w.retained[i]
	w.note("a retained message of %d bytes is released", len(r.want))
	w.require(bytes.Equal(r.Bytes(), r.want), "a retained message changed")
	w.retained = slices.Delete(w.retained, i, i+1)
	r.Release()
}
