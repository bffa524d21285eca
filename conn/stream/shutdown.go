package stream

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/engine"
)

// Shutdown stops listening, drains the listener's streams as a reactor's Drain does, and
// waits until they have ended and the port is free. Their peers stop writing, and the
// program can read and answer all that they had written. Nil means that nothing was lost.
// If ctx ends first, the rest are aborted.
func (l *Listener) Shutdown(ctx context.Context) error {
	l.drain()
	select {
	case <-l.finished:
	case <-ctx.Done():
		l.abandon()
		for _, c := range l.allStreams() {
			c.conn.Abort()
		}
		return l.opError("close", ctx.Err())
	}
	err := l.ln.Shutdown(ctx)
	l.mu.Lock()
	err = cmp.Or(l.loss, err)
	l.mu.Unlock()
	if err != nil {
		return l.opError("close", err)
	}
	return nil
}

// listenerMember is a listener as its reactor sees it. It stands for the listener's streams
// on other reactors too, and so stays for as long as any of them.
type listenerMember struct{ listener *Listener }

// Drain visits every stream, which is no work for the loop.
func (m listenerMember) Drain() { go m.listener.drain() }

func (m listenerMember) Evict() { m.listener.leave() }

func (l *Listener) join() {
	l.element = l.engine.JoinAt(engine.Servers, listenerMember{l})
	if l.element == nil {
		l.abandon()
	}
}

// leave also lets go of the clients that nobody has accepted.
func (l *Listener) leave() {
	l.abandon()
	l.engine.Leave(l.element)
}

func (l *Listener) drain() {
	_ = l.ln.Close()
	l.mu.Lock()
	l.draining = true
	// A dialler may already be writing to a stream whose handshake has yet to end here.
	wait := quietTime - time.Since(l.admitted)
	if l.opening > 0 && wait > 0 {
		time.AfterFunc(wait, l.stop)
	} else {
		l.stopLocked()
	}
	l.mu.Unlock()
	for _, c := range l.allStreams() {
		c.loop().Post(c.beginDrain)
	}
}

func (l *Listener) allStreams() []*Conn {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.streams))
}

func (l *Listener) stop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopLocked()
}

func (l *Listener) stopLocked() {
	if !l.stopped {
		l.stopped = true
		l.changed.Broadcast()
		l.finishIfEmpty()
	}
}

// forget is called by a stream that has ended.
func (l *Listener) forget(c *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, known := l.streams[c]
	if known {
		delete(l.streams, c)
		l.finishIfEmpty()
	}
}

func (l *Listener) finishIfEmpty() {
	if l.stopped && len(l.streams) == 0 {
		close(l.finished)
		l.engine.Loop().Post(l.leave)
	}
}

// noteLoss fails a Shutdown that is under way.
func (l *Listener) noteLoss(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.draining {
		l.loss = cmp.Or(l.loss, err)
	}
}
