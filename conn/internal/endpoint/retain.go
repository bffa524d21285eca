package endpoint

import (
	"bytes"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/pool"
)

// retainCharge is what a retained message counts for beside its bytes.
const retainCharge = 128

// Retained is a message that outlives its callback. Its bytes are in frame or in buffer,
// or else are a copy.
type Retained struct {
	Bytes    []byte
	endpoint *Endpoint
	frame    *pinnedFrame
	buffer   *bulk.Buffer
	released atomic.Bool
}

// pinnedFrame is a frame's memory that retained messages point into.
type pinnedFrame struct {
	endpoint *Endpoint
	pool     *pool.Pool
	buffer   path.Buffer
	refs     int
}

func (f *pinnedFrame) unref() {
	f.refs--
	if f.refs == 0 {
		f.endpoint.pinned--
		f.endpoint.release(f.buffer)
	}
}

// Retain keeps the message that is being delivered in r, in place if it can.
func (e *Endpoint) Retain(message []byte, r *Retained) {
	if !e.inCallback {
		panic("rdmareactor: Message.Retain called outside OnMessage")
	}
	e.retained += len(message) + retainCharge
	if e.retained >= e.cfg.MaxRetained && !e.ending {
		e.backlog.Set(retaining)
	}
	r.endpoint, r.Bytes = e, message
	if e.raw || !e.holdInPlace(r) {
		r.Bytes = bytes.Clone(message)
	}
}

func (e *Endpoint) holdInPlace(r *Retained) bool {
	if e.direct != nil {
		return e.pinFrame(e.direct.Buffer, r)
	}
	a := e.ready.Front()
	switch {
	case a.large == nil:
		return e.pinFrame(a.buffer, r)
	case a.large.givenAway:
		return false
	}
	a.large.givenAway, r.buffer = true, a.large.buffer
	return true
}

func (e *Endpoint) pinFrame(buffer path.Buffer, r *Retained) bool {
	if e.pin == nil && e.layer == nil && e.qp.mayPin(buffer, e.pinned) {
		e.pin = &pinnedFrame{endpoint: e, pool: e.qp.dev.Device().Pool(), buffer: buffer, refs: 1}
		e.pinned++
	}
	if e.pin == nil {
		return false
	}
	e.pin.refs++
	e.pin.pool.Pin()
	r.frame = e.pin
	return true
}

// RetainedBytes returns what counts against Config.MaxRetained.
func (e *Endpoint) RetainedBytes() int { return e.retained }

// Release gives the message back, once. It may be called anywhere.
func (r *Retained) Release() {
	if r.released.Swap(true) {
		return
	}
	r.endpoint.shared.loop.Post(r.free)
	// This is needed even if the loop has ended.
	if r.frame != nil {
		r.frame.pool.Unpin()
	}
}

func (r *Retained) free() {
	e := r.endpoint
	if r.frame != nil {
		r.frame.unref()
	}
	if r.buffer != nil {
		e.shared.buffers.Put(r.buffer)
	}
	e.retained -= len(r.Bytes) + retainCharge
	if e.retained < e.cfg.MaxRetained && !e.ending {
		e.backlog.Clear(retaining)
	}
	e.job.Schedule()
}
