package connect

import (
	"container/list"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// The connections that have broken on their way to one server take turns to redial, as
// TCP's slow start paces packets. A server that is down or paused gets a few requests,
// and one that answers gets them as fast as it does so.
const (
	// leastTurns is how many connections may redial while none is answered, and each
	// answer lets turnsPerAnswer more.
	leastTurns     = 8
	turnsPerAnswer = 3
	// turnsPerStep is how many start before other work runs.
	turnsPerStep = 8
	// vacancy is how long a turn stays unused that has ended without an answer. The link
	// has usually come back by itself then, and so will the others.
	vacancy = 50 * time.Millisecond
)

type recoveryKey struct {
	destinationKey
	remote netip.AddrPort
}

// recovery is the connections that are looking for a link to one server.
type recovery struct {
	network *Network
	key     recoveryKey
	waiting list.List
	// turns counts those that are redialling, of at most limit.
	turns, limit int
	answeredAt   time.Time
	step         loop.Job
	timer        verbs.Timer
	timing       bool
}

func (r *Redialler) joinRecovery() {
	n, key := r.first.network, recoveryKey{r.first.destinationKey(), r.ticket.latest().remote}
	rc := n.recoveries[key]
	if rc == nil {
		rc = &recovery{network: n, key: key, limit: leastTurns}
		rc.step.Init(n.loop, loop.Poll, rc.giveTurns)
		rc.timer = n.loop.NewTimer(func() {
			rc.timing = false
			rc.giveTurns()
		})
		n.recoveries[key] = rc
	}
	r.recovery, r.element = rc, rc.waiting.PushBack(r)
	rc.step.Schedule()
}

func (r *Redialler) leaveRecovery() {
	rc := r.recovery
	if rc == nil {
		return
	}
	if r.hasTurn {
		rc.turns--
	} else {
		rc.waiting.Remove(r.element)
	}
	r.recovery, r.element, r.hasTurn = nil, nil, false
	switch {
	case rc.turns+rc.waiting.Len() == 0:
		rc.timer.Stop()
		delete(rc.network.recoveries, rc.key)
	case !rc.timing:
		rc.timing = true
		rc.timer.Reset(vacancy)
	}
}

func (rc *recovery) giveTurns() {
	for given := 0; rc.turns < rc.limit && rc.waiting.Len() > 0; given++ {
		if given == turnsPerStep {
			rc.step.Schedule()
			return
		}
		r := rc.waiting.Remove(rc.waiting.Front()).(*Redialler)
		rc.turns++
		r.element, r.hasTurn = nil, true
		r.retryLater()
	}
}

func (rc *recovery) answered() {
	rc.limit = min(rc.limit+turnsPerAnswer, max(leastTurns, rc.turns+rc.waiting.Len()))
	rc.answeredAt = rc.network.loop.Now()
	rc.step.Schedule()
}

// missed notes a round that has failed or is late, which counts if no other is answered.
func (rc *recovery) missed() {
	if rc.network.loop.Now().Sub(rc.answeredAt) > roundPeriod {
		rc.limit = max(leastTurns, rc.limit/2)
	}
}

// crowded reports whether a connection should give up its turn.
func (rc *recovery) crowded() bool { return rc.turns > rc.limit }
