package rpc

import (
	"cmp"
	"container/list"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// BufferSize returns the length of the caller's Call.Buffer, which Push and Response.Write
// fill. It is zero if there is none, and once the call is answered.
func (r Request) BufferSize() int { return r.lengthOf(&r.task.buffer) }

// SourceSize is BufferSize for the caller's Call.Source, which Pull reads.
func (r Request) SourceSize() int { return r.lengthOf(&r.task.source) }

func (r Request) lengthOf(m *wire.Memory) int {
	s := r.task.sc
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.task.use != r.use {
		return 0
	}
	return int(m.Length)
}

// Push puts memory into the caller's Call.Buffer at offset, and waits until that memory is
// free again. The caller has the bytes when it has the reply. An OnLoop handler cannot
// wait, and uses Response.Write instead.
func (r Request) Push(offset int, from ...conn.Slice) error {
	if r.inLoopHandler() {
		return invalid("Push waits, and would stop the loop; use Response.Write or another kind of handler")
	}
	memory, err := holdMemory(from, 0)
	if err != nil {
		return err
	}
	t, s, done := r.task, r.task.sc, make(chan error, 1)
	s.mu.Lock()
	err = r.checkLocked()
	if err == nil {
		err = checkRange("Buffer", offset, memory.size, int(t.buffer.Length))
	}
	if err != nil || memory.size == 0 {
		s.mu.Unlock()
		memory.release()
		return err
	}
	t.pushLocked(offset, memory, func(err error) {
		done <- err
		s.host.Loop().Yield()
	})
	s.mu.Unlock()
	return <-done
}

// pushLocked calls done within host.later.
func (t *task) pushLocked(offset int, memory heldMemory, done func(error)) {
	s := t.sc
	o := &outflow{transport: &s.transport, call: &t.flow, memory: memory, remote: t.buffer, offset: offset}
	o.done = func(err error) {
		s.mu.Lock()
		if err == nil {
			t.written = max(t.written, offset+memory.size)
		}
		err = t.explainLocked(err)
		s.mu.Unlock()
		done(err)
	}
	t.usedMemory = true
	s.mux.Send(&t.flow, o.bulk())
}

func (t *task) sendWrittenLocked() {
	t.sc.sendCopy(&t.flow, wire.KindWritten, wire.AppendNumber(nil, int64(t.written)))
}

// Pull fills into, whose region needs LocalWrite, from the caller's Call.Source at offset.
// It waits until into is free again, which on failure is when no more will be put there.
// A call has one Pull at a time. An OnLoop handler cannot wait, and uses PullFunc instead.
func (r Request) Pull(offset int, into conn.Slice) error {
	if r.inLoopHandler() {
		return invalid("Pull waits, and would stop the loop; use PullFunc or another kind of handler")
	}
	done := make(chan error, 1)
	err := r.PullFunc(offset, into, func(err error) {
		done <- err
		r.task.sc.host.Loop().Yield()
	})
	if err != nil {
		return err
	}
	return <-done
}

// PullFunc is Pull without the wait. Unless it returns an error, done gets the result on the loop.
func (r Request) PullFunc(offset int, into conn.Slice, done func(error)) error {
	release, err := into.Hold(conn.LocalWrite)
	if err != nil {
		return err
	}
	t, s := r.task, r.task.sc
	p := &pull{task: t, into: into, offset: offset, release: release, done: done}
	byRead := s.canRead(into)
	s.mu.Lock()
	defer s.mu.Unlock()
	err = r.checkLocked()
	if err == nil {
		err = checkRange("Source", offset, into.Len(), int(t.source.Length))
	}
	if err == nil && t.pull != nil {
		err = invalid("a call has one Pull at a time")
	}
	if err != nil {
		release()
		return err
	}
	t.pull, t.usedMemory = p, true
	s.server.running.Add(1)
	switch {
	case into.Len() == 0:
		s.finishPullLocked(p)
	case byRead && t.source.Keyed:
		p.byRead, p.turn = true, s.pulls.waiting.PushBack(p)
		s.readLocked()
	default:
		s.sendCopy(&t.flow, wire.KindPull, wire.AppendNumber(wire.AppendNumber(nil, int64(offset)), int64(into.Len())))
	}
	return nil
}

// canRead reports whether a Read can land in a slice. An iWARP adapter takes the answer to
// a Read as if the peer wrote it.
func (s *serverConn) canRead(into conn.Slice) bool {
	info := s.conn.Info()
	if !s.keyed || info.ReadDepth == 0 {
		return false
	}
	if !info.Capabilities.ReadNeedsRemoteWrite {
		return true
	}
	release, err := into.Hold(conn.RemoteWrite)
	if err == nil {
		release()
	}
	return err == nil
}

// pull is a Pull under way, by Reads or else by messages. serverConn.mu guards it.
type pull struct {
	task    *task
	into    conn.Slice
	offset  int
	release func()
	done    func(error)

	byRead bool
	// moved counts the bytes that Reads have been started for, or that have arrived.
	moved, reads int
	turn         *list.Element
	err          error
}

// pulls is a connection's pulls by Read. They take turns, with few bytes in flight,
// because a message waits for the Reads before it.
type pulls struct {
	waiting list.List
	pacer   mux.Pacer
}

func (s *serverConn) readLocked() {
	all := &s.pulls
	for all.waiting.Len() > 0 && all.pacer.HasRoom() {
		p := all.waiting.Front().Value.(*pull)
		size := min(all.pacer.Piece(), mux.MaxOneSided, p.into.Len()-p.moved)
		err := s.post(conn.Op{
			Kind: conn.OpRead, Local: []conn.Slice{p.into.Sub(p.moved, size)}, Remote: p.task.source.Descriptor, Offset: uint64(p.offset + p.moved),
			Done: func(err error) { s.readEnded(p, err) },
		})
		if err != nil {
			s.stopPullLocked(p, err)
			continue
		}
		all.pacer.OneSided = true
		all.pacer.Sent(size)
		all.pacer.Mark(s.Now())
		p.moved, p.reads = p.moved+size, p.reads+1
		all.waiting.MoveToBack(p.turn)
		if p.moved == p.into.Len() {
			all.waiting.Remove(p.turn)
		}
	}
}

func (s *serverConn) readEnded(p *pull, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.Now()
	s.pulls.pacer.Confirm(now, now)
	p.reads--
	if err != nil || p.err != nil || p.moved == p.into.Len() {
		s.stopPullLocked(p, err)
	}
	s.readLocked()
}

// pulledLocked takes a Bulk message.
func (s *serverConn) pulledLocked(p *pull, body []byte) error {
	offset, bytes, err := wire.CutNumber(body)
	if err != nil || p.byRead || offset != int64(p.offset+p.moved) || len(bytes) > p.into.Len()-p.moved {
		return errors.New("bulk data came that was not asked for")
	}
	p.moved += copy(p.into.Bytes()[p.moved:], bytes)
	if p.moved == p.into.Len() {
		s.finishPullLocked(p)
	}
	return nil
}

// stopPullLocked starts no more Reads, and finishes the pull when it has none in flight.
func (s *serverConn) stopPullLocked(p *pull, cause error) {
	p.err = cmp.Or(p.err, cause)
	if p.turn != nil {
		s.pulls.waiting.Remove(p.turn)
	}
	if p.reads == 0 {
		s.finishPullLocked(p)
	}
}

func (s *serverConn) finishPullLocked(p *pull) {
	p.task.pull = nil
	s.host.later(func() {
		defer s.server.running.Done()
		p.release()
		s.host.callback(func() { p.done(p.err) })
	})
}
