package faulttest

import (
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// gate is what an item waits for. The zero gate is open.
type gate struct {
	due  time.Time
	held bool
	// yields opens the gate when another item has passed.
	yields bool
}

// lanes is a set of one owner's queues, within each of which order is kept.
type lanes uint8

const (
	sendLane lanes = 1 << iota
	receiveLane
	allLanes = sendLane | receiveLane
)

type item[K comparable, T any] struct {
	value T
	owner K
	// The item stays behind others in its lanes, and keeps back those in blocks.
	lanes, blocks lanes
	gate
}

// delayQueue keeps items back until their gates open.
type delayQueue[K comparable, T any] struct {
	host    verbs.Host
	timer   verbs.Timer
	waiting []item[K, T]
	blocked map[K]lanes
	ready   fifo.Queue[T]
	// yielding is set if a waiting item may yield.
	yielding bool
	// wake is told when items that had waited become ready.
	wake func()
}

func newDelayQueue[K comparable, T any](host verbs.Host, wake func()) *delayQueue[K, T] {
	l := &delayQueue[K, T]{host: host, blocked: map[K]lanes{}, wake: wake}
	l.timer = host.NewTimer(l.advance)
	return l
}

func (l *delayQueue[K, T]) len() int { return len(l.waiting) + l.ready.Len() }

func (l *delayQueue[K, T]) push(it item[K, T]) {
	if it.gate == (gate{}) && l.blocked[it.owner]&it.lanes == 0 {
		l.ready.Push(it.value)
		if l.yielding {
			l.yielding = false
			l.open(func(other *item[K, T]) bool { return other.yields })
		}
		return
	}
	l.waiting = append(l.waiting, it)
	l.blocked[it.owner] |= it.blocks
	l.yielding = l.yielding || it.yields
	if !it.due.IsZero() {
		l.advance()
	}
}

// open opens the gates of the chosen items.
func (l *delayQueue[K, T]) open(chosen func(*item[K, T]) bool) {
	for i := range l.waiting {
		if chosen(&l.waiting[i]) {
			l.waiting[i].gate = gate{}
		}
	}
	l.advance()
}

func (l *delayQueue[K, T]) openAll() { l.open(func(*item[K, T]) bool { return true }) }

func (l *delayQueue[K, T]) advance() {
	now, before := l.host.Now(), l.ready.Len()
	var next time.Time
	clear(l.blocked)
	kept := l.waiting[:0]
	for _, it := range l.waiting {
		early := it.due.After(now)
		if !it.held && !early && l.blocked[it.owner]&it.lanes == 0 {
			l.ready.Push(it.value)
			continue
		}
		if early && (next.IsZero() || it.due.Before(next)) {
			next = it.due
		}
		l.blocked[it.owner] |= it.blocks
		kept = append(kept, it)
	}
	clear(l.waiting[len(kept):])
	l.waiting = kept
	l.timer.Stop()
	if !next.IsZero() {
		l.timer.Reset(next.Sub(now))
	}
	if l.ready.Len() > before {
		l.wake()
	}
}
