package mux

import (
	"math"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

const (
	// MaxFlight is the most that a pacer lets out unconfirmed.
	MaxFlight     = 16 << 20
	minFlight     = 8 << 10
	initialFlight = 64 << 10
	// What is kept in flight beyond the round trip's needs carries the link through the pauses
	// of both ends, and is what a small call waits behind. It is queueBytes, or a part of the
	// round trip if that is more, within these times.
	minQueueTime, maxQueueTime = 50 * time.Microsecond, 2 * time.Millisecond
	queueBytes, queuesPerTrip  = 384 << 10, 3
	// oneSidedQueueBytes is larger, since the other end copies none of it.
	oneSidedQueueBytes = 2 * MaxOneSided
	// maxCrossedBytes stops two ends that send in bulk from outbidding each other's queue.
	maxCrossedBytes = 2 << 20
	// A round trip of less than pieceTime is mostly the ends' work on the bytes beside the mark,
	// so it is measured again by this many marks that travel alone.
	loneMarks = 3
	// minPiece and pieceTime size a call's turn.
	minPiece  = 1 << 10
	pieceTime = time.Millisecond
	// The rate is the best of two periods, each of at least this time and periodTrips round trips.
	minPeriod   = 250 * time.Millisecond
	periodTrips = 8
	// probePeriods is how often a busy link is left to empty, to measure its round trip.
	probePeriods = 8
	// leastGrowth is by how much a round trip must raise the rate for it to count as growing.
	leastGrowth = 1.15
	// A busy link has between so many marks in flight, one for each piece.
	fewestMarks, mostMarks = 4, 16
)

// Pacer keeps little more in flight than a link can carry, so that what goes next is decided
// late. It learns the rate and the round trip from marks that the peer confirms. Its
// zero value is ready for use.
type Pacer struct {
	// OneSided means that the latest bytes went by Write or Read.
	OneSided bool

	sent, marked, confirmed int64
	marks                   fifo.Queue[mark]
	// from is where the next sample of the rate starts.
	from point
	// rates are the best of this period and the last, in bytes a second.
	rates [2]float64
	// trip is the round trip of the empty link, and periodTrip the least of this period.
	trip, periodTrip time.Duration
	periodStart      time.Duration
	// offset turns the peer's clock into ours. It is a guess, whose error is added to the
	// way out and taken from the way back. out is that of the empty link, and back is a
	// recent mean, with the peer's queue.
	offset, out, back time.Duration
	// periods counts those in which the limit was reached. Only they can lower it.
	periods int
	limited bool
	// draining means that the link is to empty, after which the next mark is a probe.
	draining bool
	// lone counts the marks that are yet to travel alone. refined means that trip has had its own.
	lone    int
	refined bool
	// A round lasts until the bytes past roundEnd are confirmed, and began at roundRate.
	roundEnd  int64
	roundRate float64
	// steady means that the last round did not raise the rate.
	steady bool
	// These count each end's marks in this period. crossed means that in the last, the peer
	// sent in bulk too.
	ownMarks, peerMarks int
	crossed             bool
	limit               int
}

type point struct {
	bytes int64
	at    time.Duration
}

type mark struct {
	point
	from        point
	probe, lone bool
}

// Limit returns how many bytes may be in flight.
func (p *Pacer) Limit() int {
	if p.limit == 0 {
		return initialFlight
	}
	return p.limit
}

func (p *Pacer) inFlight() int { return int(p.sent - p.confirmed) }

func (p *Pacer) rate() float64 { return max(p.rates[0], p.rates[1]) }

// Piece returns how many bytes make one turn.
func (p *Pacer) Piece() int {
	piece := p.Limit() / fewestMarks
	if p.periods > 0 || p.limit > initialFlight {
		piece = min(piece, int(p.rate()*pieceTime.Seconds()))
	}
	return max(piece, minPiece)
}

// HasRoom reports whether more may be sent. If not, a confirmation will make room.
func (p *Pacer) HasRoom() bool {
	room := p.inFlight() < p.Limit() && (!p.draining || p.marks.Len() == 0)
	p.limited = p.limited || !room
	return room
}

// mayCarry is HasRoom for an owner that can send a mark without any bytes.
func (p *Pacer) mayCarry() bool { return p.HasRoom() && p.lone == 0 }

// Sent counts bytes that have left.
func (p *Pacer) Sent(bytes int) { p.sent += int64(bytes) }

func (p *Pacer) markDue() bool {
	return int(p.sent-p.marked) >= min(p.Limit()/fewestMarks, max(p.Limit()/mostMarks, p.Piece()))
}

// needsMark reports whether the link is to be measured, or nothing else would make room.
func (p *Pacer) needsMark() bool {
	return p.marks.Len() == 0 && (p.trip == 0 || p.draining || p.lone > 0 || p.inFlight() >= p.Limit())
}

// Mark notes that the peer will confirm all that has been sent.
func (p *Pacer) Mark(now time.Duration) {
	m := mark{point: point{p.sent, now}, from: p.from}
	if p.marks.Len() == 0 {
		// The link may have been idle, which must not count against the marks that follow.
		p.from = point{p.sent, now - p.back}
		m.probe, p.draining = p.draining, false
		m.lone = p.lone > 0
	}
	p.marks.Push(m)
	p.marked = p.sent
	p.ownMarks++
}

// Confirm takes the confirmation of the oldest mark, which has arrived at a time on the
// peer's clock. Confirmations that wait in the peer's own queue come in bursts, and only
// that time tells the rate.
func (p *Pacer) Confirm(now, arrived time.Duration) {
	m := p.marks.Pop()
	p.confirmed = m.bytes
	trip := max(1, now-m.at)
	if p.trip == 0 {
		p.offset, p.trip, p.out = now-arrived, trip, trip
	}
	arrived += p.offset
	if m.bytes >= p.from.bytes {
		p.from = point{m.bytes, arrived}
	}
	out, back := arrived-m.at, now-arrived
	if m.probe && p.crossed {
		// Only the way out has been emptied.
		p.trip, p.out = p.trip+max(0, out-p.out), out
	} else if m.probe {
		p.trip, p.out = trip, out
	}
	p.out = min(p.out, out)
	p.trip = min(p.trip, p.out+back)
	p.refine(m)
	p.back += (back - p.back) / mostMarks
	if p.periodTrip == 0 {
		p.periodStart, p.periodTrip = now, math.MaxInt64
	}
	p.periodTrip = min(p.periodTrip, trip)
	p.rates[0] = max(p.rates[0], float64(m.bytes-m.from.bytes)/max(1, arrived-m.from.at).Seconds())
	if m.bytes > p.roundEnd {
		p.roundEnd, p.roundRate, p.steady = p.sent, p.rate(), p.rate() < leastGrowth*p.roundRate
	}
	if now-p.periodStart >= max(minPeriod, periodTrips*p.periodTrip) {
		p.endPeriod()
	}
	least := minFlight
	if p.periods == 0 {
		least = initialFlight
	}
	p.limit = max(least, int(min(p.rate()*p.flightTime().Seconds(), MaxFlight)))
}

// refine follows the confirmation of m, and starts the lone marks when they are due.
func (p *Pacer) refine(m mark) {
	if m.lone {
		p.lone--
	}
	if m.probe {
		p.refined = false
	}
	if !p.refined && p.trip < pieceTime {
		p.refined, p.lone = true, loneMarks
	}
}

// timeOf returns how long the link takes for so many bytes.
func (p *Pacer) timeOf(bytes float64) time.Duration {
	return time.Duration(bytes / max(1, p.rate()) * float64(time.Second))
}

func (p *Pacer) queueTime() time.Duration {
	queue := p.timeOf(queueBytes)
	if p.OneSided {
		queue = p.timeOf(oneSidedQueueBytes)
	}
	return min(max(queue, p.trip/queuesPerTrip, minQueueTime), maxQueueTime)
}

// flightTime lets the rate double with each round trip while it grows. After that, as much
// would only make a queue of a whole round trip, unless confirmations come in bursts from
// behind the peer's queue. It exceeds that queue only a little, since the peer does the same.
func (p *Pacer) flightTime() time.Duration {
	empty, queueTime := max(0, p.trip), p.queueTime()
	switch {
	case p.crossed:
		return max(2*empty+queueTime, min((p.out+p.back)*9/8, p.timeOf(maxCrossedBytes)))
	case p.steady:
		// The pauses of both ends weigh more on a short link.
		return min(2*empty, empty*5/4+queueTime) + queueTime
	}
	return 2*empty + queueTime
}

func (p *Pacer) endPeriod() {
	if p.limited {
		p.periods++
		p.rates = [2]float64{0, p.rates[0]}
		// More delay than our own queue explains means that the link has changed.
		p.draining = p.periods%probePeriods == 0 || p.periodTrip > max(p.flightTime(), maxQueueTime)*5/4
	}
	p.limited, p.periodTrip = false, 0
	p.crossed, p.ownMarks, p.peerMarks = fewestMarks*p.peerMarks > p.ownMarks, 0, 0
}

// shortTrip reports whether a round trip takes less time than sending so many bytes.
func (p *Pacer) shortTrip(bytes int) bool { return p.rate()*p.trip.Seconds() < float64(bytes) }
