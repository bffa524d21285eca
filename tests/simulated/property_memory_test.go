package simulated

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

func (w *world) register(mem []byte, access conn.Access) *conn.Region {
	r, err := conn.Register(mem, access)
	if err != nil {
		panic(err)
	}
	w.regions = append(w.regions, r)
	return r
}

// pieces cuts the start of a region into a list.
func pieces(d rng, r *conn.Region, size int) []conn.Slice {
	var list []conn.Slice
	at := 0
	for range oneOf(d, 0, 0, 1, 2, 6) {
		length := d.IntN(size - at + 1)
		list, at = append(list, r.Slice(at, length)), at+length
	}
	return append(list, r.Slice(at, size-at))
}

// track counts an operation as pending, and returns its Done. What accepted is
// given tells whether the operation was taken.
func (w *world) track(s *session, what string, then func(error)) (done func(error), accepted func(error) bool) {
	called, expectIf := w.expectOnce("Done of " + what)
	done = func(err error) {
		called()
		w.note("%s: %s is done: %v", s.name, what, err)
		w.require(!s.closed, "%s: %s was done after OnClose", s.name, what)
		s.pending--
		s.failedOps = s.failedOps || err != nil
		then(err)
		w.actInCallback()
	}
	return done, func(err error) bool {
		w.note("%s posts %s: %v", s.name, what, err)
		expectIf(err == nil)
		if err == nil {
			s.pending++
		}
		return w.admitted(s, err)
	}
}

// post runs an operation on a region of its own, which is overwritten as soon as the
// library says that it is free.
func (w *world) post(d rng, s *session, what string, o conn.Op, content []byte, then func(mem []byte, err error)) bool {
	mem := append(bytes.Clone(content), 0)
	access := conn.LocalWrite
	if o.Kind == conn.OpRead && s.Info().Capabilities.ReadNeedsRemoteWrite {
		access |= conn.RemoteWrite
	}
	region := w.register(mem, access)
	defer region.Close()
	o.Local = pieces(d, region, len(content))
	if o.Kind == conn.OpFetchAdd {
		o.Local = []conn.Slice{region.Slice(0, 8)}
	}
	done, accepted := w.track(s, what, func(err error) {
		then(mem[:len(content)], err)
		clear(mem)
	})
	o.Done, o.Fence = done, d.oneIn(8)
	return accepted(s.Post(o))
}

func (w *world) postMessage(d rng, s *session, o conn.Op) {
	m := &message{bytes: w.content(randomSize(d, s))}
	o.Kind = conn.OpSend
	if !s.raw {
		o.Header = m.bytes[:min(len(m.bytes), oneOf(d, 0, 8, 2000))]
	}
	what := fmt.Sprintf("message %d of %d bytes", len(s.outgoing().sent), len(m.bytes))
	if w.post(d, s, what, o, m.bytes[len(o.Header):], func(_ []byte, err error) { m.failed = err != nil }) {
		s.outgoing().sent = append(s.outgoing().sent, m)
	}
}

func (w *world) postFlush(s *session) {
	done, accepted := w.track(s, "a flush", func(error) {})
	accepted(s.Post(conn.Op{Kind: conn.OpFlush, Done: done}))
}

// giveUpSending waits for a send, under a context that ends within a few steps.
func (w *world) giveUpSending(d rng, s *session) {
	if s.Stats().Backlog > 0 {
		// Callbacks could then put their messages ahead of this one.
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	_, err := s.Reactor().AfterFunc(time.Duration(d.IntN(30_000)), cancel)
	if err != nil {
		return
	}
	// A shorter one could equal the next message, whose arrival would be taken for its own.
	m := &message{bytes: w.content(max(4, randomSize(d, s))), failed: true}
	region := w.register(append(bytes.Clone(m.bytes), 0), 0)
	defer region.Close()
	w.note("%s waits for message %d of %d bytes", s.name, len(s.outgoing().sent), len(m.bytes))
	s.outgoing().sent = append(s.outgoing().sent, m)
	err = s.Do(ctx, conn.Op{Kind: conn.OpSend, Local: []conn.Slice{region.Slice(0, len(m.bytes))}})
	w.note("%s has waited: %v", s.name, err)
	_, inFlight := errors.AsType[*conn.InFlightError](err)
	if !inFlight {
		clear(region.Bytes())
	}
}

// A loan has a counter, then a part to read, then a part to write.
const counterSize, loanHalf = 8, 6000

// loan is memory that a session's peer may use.
type loan struct {
	owner      *session
	region     *conn.Region
	window     *conn.Window
	descriptor conn.Descriptor
	readable   []byte
	// written bytes are taken, and users counts unfinished operations.
	written, users int
	counter        uint64
	wrote, revoked bool
	// final is the memory as it was when the peer could no longer reach it.
	final []byte
}

func (l *loan) usable() bool {
	return !l.revoked && l.owner.peer() != nil && l.owner.peer().open()
}

func (w *world) lend(s *session) {
	l := &loan{owner: s, readable: w.content(loanHalf)}
	mem := slices.Concat(make([]byte, counterSize), l.readable, make([]byte, loanHalf))
	done, accepted := w.track(s, "a loan", func(err error) {
		if err == nil {
			w.loans = append(w.loans, l)
		}
	})
	if !s.Info().Capabilities.Windows {
		l.region = w.register(mem, conn.RemoteRead|conn.RemoteWrite)
		accepted(s.DescribeFunc(l.region.All(), func(descriptor conn.Descriptor, err error) {
			l.descriptor = descriptor
			done(err)
		}))
		return
	}
	l.region = w.register(mem, conn.LocalWrite)
	accepted(s.LendFunc(l.region.All(), conn.RemoteRead|conn.RemoteWrite|conn.RemoteAtomic, func(window *conn.Window, err error) {
		l.window = window
		if err == nil {
			l.descriptor = window.Descriptor()
		}
		done(err)
	}))
}

func (w *world) useLoan(d rng, l *loan) {
	s, size := l.owner.peer(), oneOf(d, 1, 100, 2000)
	access := func(what string, o conn.Op, content []byte, check func([]byte)) bool {
		o.Remote = l.descriptor
		posted := w.post(d, s, what, o, content, func(mem []byte, err error) {
			l.users--
			if err == nil {
				check(mem)
			}
		})
		if posted {
			l.users++
		}
		return posted
	}
	read := func(offset int, want []byte) {
		access("a Read", conn.Op{Kind: conn.OpRead, Offset: uint64(offset)}, make([]byte, len(want)), func(got []byte) {
			w.require(bytes.Equal(got, want) || s.failedOps, "%s read the wrong %d bytes at %d", s.name, len(want), offset)
		})
	}
	way := d.IntN(3)
	switch {
	case way == 0 && l.written+size <= loanHalf:
		content, offset := w.content(size), counterSize+loanHalf+l.written
		l.written += size
		// A Write that has completed on iWARP may still be on its way.
		if access("a Write", conn.Op{Kind: conn.OpWrite, Offset: uint64(offset)}, content, func([]byte) {}) {
			l.wrote = true
			read(offset, content)
		}
	case way == 1 && l.window != nil:
		access("an addition", conn.Op{Kind: conn.OpFetchAdd, Operand: 1}, make([]byte, counterSize), func(old []byte) {
			got := binary.NativeEndian.Uint64(old)
			w.require(got == l.counter, "%s fetched %d from a counter at %d", s.name, got, l.counter)
			l.counter++
		})
	default:
		offset := d.IntN(loanHalf - size)
		read(counterSize+offset, l.readable[offset:][:size])
	}
}

// revoke ends a loan by one of the three ways. A peer that is using it may fail.
func (w *world) revoke(d rng, l *loan) {
	byPeer := l.window != nil && l.usable() && d.oneIn(3)
	w.note("a loan of %s is revoked, by its peer: %t", l.owner.name, byPeer)
	l.revoked = true
	l.owner.mayFail = l.owner.mayFail || !byPeer && (l.users > 0 || l.wrote && l.window == nil)
	switch {
	case byPeer:
		w.postMessage(d, l.owner.peer(), conn.Op{Invalidate: true, Remote: l.descriptor})
	case l.window == nil || d.oneIn(2):
		_ = l.region.Close()
	default:
		called, expectIf := w.expectOnce("the callback of RevokeFunc")
		expectIf(true)
		l.window.RevokeFunc(func() {
			called()
			l.final = bytes.Clone(l.region.Bytes())
		})
	}
}
