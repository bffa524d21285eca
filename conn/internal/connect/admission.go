package connect

import (
	"container/list"
	"slices"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Limits of what a listener keeps for races.
const (
	// maxAttempts is how many requests of one dial may be in their handshake.
	maxAttempts = 8
	// A race that has ended is kept for its late requests, within these two.
	raceMemory = 30 * time.Second
	keptRaces  = 4096
)

// admission is the requests of one dial. They have one place among the listener's
// connections, one answer from the application, and at most one winner.
type admission struct {
	listener *Listener
	// network runs all the requests. It is set before the first that is admitted.
	network  *Network
	answered atomic.Bool

	// Listener.mu guards these. element is nil while requests is empty.
	element              *list.Element
	requests             []*Request
	value                *atomic.Pointer[any]
	established, counted bool

	// The requests' loop alone uses these.
	asked  bool
	answer *answer
}

// answer is a reply, or else a refusal.
type answer struct {
	reply   []byte
	refusal *wire.Refusal
	// byApplication marks the only kind of reason that a raw peer gets.
	byApplication bool
}

type raceKey struct {
	trace trace.TraceID
	span  trace.SpanID
	// data keeps an answer from covering a hello that the application has not seen.
	data string
}

type recentRace struct {
	key raceKey
	at  time.Time
}

// races finds the admission of a racing hello. Listener.mu guards it.
type races struct {
	byKey map[raceKey]*admission
	byAge fifo.Queue[recentRace]
	timer verbs.Timer
}

// admissionLocked returns the admission that a hello belongs to, on the loop.
func (ln *Listener) admissionLocked(hello wire.Terms) *admission {
	if !hello.Racing {
		return &admission{listener: ln}
	}
	rs, key := &ln.races, raceKey{hello.Trace.TraceID(), hello.Trace.SpanID(), string(hello.Data)}
	if rs.byKey == nil {
		rs.byKey, rs.timer = map[raceKey]*admission{}, ln.network.loop.NewTimer(func() {
			ln.mu.Lock()
			defer ln.mu.Unlock()
			ln.forgetRacesLocked()
		})
	}
	a := rs.byKey[key]
	if a == nil {
		a = &admission{listener: ln}
		rs.byKey[key] = a
		rs.byAge.Push(recentRace{key, ln.network.loop.Now()})
		ln.forgetRacesLocked()
	}
	return a
}

func (ln *Listener) forgetRacesLocked() {
	const batch = 256
	rs, now := &ln.races, ln.network.loop.Now()
	for n := 0; n < batch && rs.byAge.Len() > 0; n++ {
		if now.Sub(rs.byAge.Front().at) < raceMemory && rs.byAge.Len() <= keptRaces+ln.handshakes.Len() {
			break
		}
		key := rs.byAge.Pop().key
		a := rs.byKey[key]
		if a.element != nil && !a.established {
			rs.byAge.Push(recentRace{key, now})
		} else {
			delete(rs.byKey, key)
		}
	}
	rs.byAge.Trim()
	if rs.byAge.Len() > 0 && !ln.stopped {
		rs.timer.Reset(rs.byAge.Front().at.Add(raceMemory).Sub(now))
	}
}

// decide gives the one answer. It may be called anywhere.
func (a *admission) decide(with answer) error {
	if a.answered.Swap(true) || !a.network.loop.Post(func() { a.apply(with) }) {
		return cause.ErrClosed
	}
	return nil
}

// apply answers the requests that wait. Later ones find the answer for themselves.
func (a *admission) apply(with answer) {
	a.answer = &with
	for _, r := range a.attempts() {
		if r.link != nil && r.link.in(fsm.Requested) {
			r.follow()
		}
	}
}

func (a *admission) attempts() []*Request {
	a.listener.mu.Lock()
	defer a.listener.mu.Unlock()
	return slices.Clone(a.requests)
}

// Connected counts the connection as established, and ends the other attempts of its dial.
func (r *Request) Connected() {
	ln, a := r.listener, r.admission
	ln.mu.Lock()
	ln.handshakes.Remove(a.element)
	a.element, a.established, a.counted, a.value = ln.established.PushBack(a), true, true, nil
	ln.accepted++
	shuttingDown := ln.shutdown != nil
	ln.mu.Unlock()
	for _, attempt := range a.attempts() {
		l := attempt.link
		switch {
		case attempt == r || l == nil || l.in(fsm.Idle):
		case l.in(fsm.Securing):
			l.fail(l.owner.Rejection(refusalOfSuperseded))
		default:
			attempt.reject(refusalOfSuperseded)
		}
	}
	if shuttingDown {
		r.conn.Drain()
	}
}

// Finish counts the request as ended, and the dial with its last request.
func (r *Request) Finish() {
	ln, a := r.listener, r.admission
	ln.mu.Lock()
	isThis := func(other *Request) bool { return other == r }
	a.requests = slices.DeleteFunc(a.requests, isThis)
	if r.Resumes != nil {
		r.resumable.pending = slices.DeleteFunc(r.resumable.pending, isThis)
	} else if r.resumable != nil && r.resumable.request == r {
		// It never opened.
		delete(ln.tickets.byID, r.resumable.id)
	}
	if len(a.requests) == 0 {
		if a.element != nil {
			// A list ignores the elements of another.
			ln.established.Remove(a.element)
			ln.handshakes.Remove(a.element)
			a.element = nil
		}
		if !a.counted {
			a.counted = true
			ln.refused++
		}
	}
	ln.mu.Unlock()
	ln.checkShutdown()
}
