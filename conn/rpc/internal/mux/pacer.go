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
	// queueTime is how much is kept in flight beyond what the round trip needs. It carries
	// the link through the pauses of both ends, and is what a small call waits behind.
	queueTime = 2 * time.Millisecond
	// minPiece and pieceTime size a call's turn.
	minPiece  = 1 << 10
	pieceTime = time.Millisecond
	// The rate is the best of two periods, each of at least this time and periodTrips round trips.
	minPeriod   = 250 * time.Millisecond
	periodTrips = 8
	// probePeriods is how often a busy link is left to empty, to measure its round trip.
	probePeriods = 8
)

// Pacer keeps little more in flight than a link can carry, so that what goes next is decided
// late. It learns the rate and the round trip from marks that the peer confirms. Its
// zero value is ready for use.
type Pacer struct {
	sent, marked, confirmed int64
	marks                   fifo.Queue[mark]
	// from is where the next sample of the rate starts.
	from point
	// rates are the best of this period and the last, in bytes a second.
	rates [2]float64
	// trip is the round trip of the empty link, and periodTrip the least of this period.
	trip, periodTrip time.Duration
	periodStart      time.Duration
	// periods counts those in which the limit was reached. Only they can lower it.
	periods int
	limited bool
	// draining means that the link is to empty, after which the next mark is a probe.
	draining bool
	// crossed means that the peer has been sending in bulk since the probe left.
	crossed bool
	limit   int
}

type point struct {
	bytes int64
	at    time.Duration
}

type mark struct {
	point
	from  point
	probe bool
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
	piece := p.Limit() / 4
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

// Sent counts bytes that have left.
func (p *Pacer) Sent(bytes int) { p.sent += int64(bytes) }

// markDue keeps about four marks in flight on a busy link.
func (p *Pacer) markDue() bool { return int(p.sent-p.marked) >= p.Limit()/4 }

// needsMark reports whether the link is to be measured, or nothing else would make room.
func (p *Pacer) needsMark() bool {
	return p.marks.Len() == 0 && (p.trip == 0 || p.draining || p.inFlight() >= p.Limit())
}

// Mark notes that the peer will confirm all that has been sent.
func (p *Pacer) Mark(now time.Duration) {
	m := mark{point: point{p.sent, now}, from: p.from}
	if p.marks.Len() == 0 {
		// The link may have been idle, which must not count against the marks that follow.
		p.from = m.point
		m.probe, p.draining, p.crossed = p.draining, false, false
	}
	p.marks.Push(m)
	p.marked = p.sent
}

// Confirm takes the confirmation of the oldest mark.
func (p *Pacer) Confirm(now time.Duration) {
	m := p.marks.Pop()
	p.confirmed = m.bytes
	if m.bytes >= p.from.bytes {
		p.from = point{m.bytes, now}
	}
	trip := max(1, now-m.at)
	// Behind the peer's own queue, each end would take the other's for the link's.
	if p.trip == 0 || trip < p.trip || m.probe && (!p.crossed || p.limit == minFlight) {
		p.trip = trip
	}
	if p.periodTrip == 0 {
		p.periodStart, p.periodTrip = now, math.MaxInt64
	}
	p.periodTrip = min(p.periodTrip, trip)
	p.rates[0] = max(p.rates[0], float64(m.bytes-m.from.bytes)/max(1, now-m.from.at).Seconds())
	if now-p.periodStart >= max(minPeriod, periodTrips*p.periodTrip) {
		p.endPeriod()
	}
	least := minFlight
	if p.periods == 0 {
		least = initialFlight
	}
	p.limit = max(least, int(min(p.rate()*p.flightTime().Seconds(), MaxFlight)))
}

// flightTime has twice the round trip, so that the rate can double with each.
func (p *Pacer) flightTime() time.Duration { return 2*p.trip + queueTime }

func (p *Pacer) endPeriod() {
	if p.limited {
		p.periods++
		p.rates = [2]float64{0, p.rates[0]}
		// More delay than our own queue explains means that the link has changed.
		p.draining = p.periods%probePeriods == 0 || p.periodTrip > p.flightTime()*5/4
	}
	p.limited, p.periodTrip = false, 0
}

// shortTrip reports whether a round trip takes less time than sending so many bytes.
func (p *Pacer) shortTrip(bytes int) bool { return p.rate()*p.trip.Seconds() < float64(bytes) }
