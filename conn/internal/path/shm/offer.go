package shm

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// An offer is a tag, the random part of a socket's name, and a token.
	offerTag   = 1
	secretSize = 16
	offerSize  = 1 + 2*secretSize
	// meetingTime bounds a meeting, and with it the use of a worker.
	meetingTime = 2 * time.Second
)

// offer is the body of the control frame that proposes rings.
type offer [offerSize]byte

func (o *offer) name() []byte  { return o[1 : 1+secretSize] }
func (o *offer) token() []byte { return o[1+secretSize:] }

func (p *Path) mayMeet() bool {
	return p.rings == nil && p.cancel == nil && !p.stopped && p.shared.rings < maxRings && p.shared.meetings < maxMeetings
}

// offer opens a socket, and tells the peer where.
func (p *Path) offer() {
	if !p.mayMeet() {
		return
	}
	o := &offer{offerTag}
	_, _ = rand.Read(o[1:])
	serve, err := host(o, p.shared.Users)
	if err != nil {
		p.stay(err)
		return
	}
	p.Enclose(o[:])
	p.meet(serve)
}

// accept goes to the socket of an offer. An unknown body is ignored.
func (p *Path) accept(body []byte) {
	if p.cfg.Offers || len(body) < offerSize || body[0] != offerTag {
		return
	}
	o := offer(body)
	switch users := p.shared.Users; {
	case p.mayMeet():
		p.meet(func(ctx context.Context) (meeting, error) { return visit(ctx, &o, users) })
	case !p.stopped:
		// The peer need not wait out its offer.
		decline(&o)
	}
}

// meet runs one side of a meeting on a worker. If any step fails, the connection stays
// as it was.
func (p *Path) meet(run func(context.Context) (meeting, error)) {
	s := p.shared
	ctx, cancel := context.WithTimeout(context.Background(), meetingTime)
	s.rings, s.meetings, p.cancel = s.rings+1, s.meetings+1, cancel
	var (
		m   meeting
		err error
	)
	s.loop.Offload(verbs.LaneDial, func() { m, err = run(ctx) }, func() {
		cancel()
		s.meetings, p.cancel = s.meetings-1, nil
		if err == nil && p.stopped {
			m.close()
			err = context.Canceled
		} else if err == nil {
			err = p.attach(m)
		}
		if err != nil {
			s.rings--
			p.stay(err)
		}
	})
}

func (p *Path) stay(why error) {
	if p.holdOff = retryAfter; why == errDeclined { //nolint:errorlint // It is never wrapped.
		p.holdOff = usagePeriod
	}
	if p.shared.Churn > 0 {
		p.holdOff = 0
	}
	if !p.stopped {
		p.shared.loop.Logger().Debug("a connection stays off shared memory", "error", why)
	}
}
