package iwarp

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// stack is one loop's provider. It owns every buffer that its connections use
// only while they are being served.
type stack struct {
	options Provider
	host    verbs.Host
	sink    verbs.Sink
	device  device
	keys    keyTable
	qps     map[uint32]queuePair
	lastQP  uint32

	// Events wait here until no connection is in the middle of anything, since
	// the sink may call any method.
	events fifo.Queue[pendingEvent]
	// writers have something to send at the end of the turn.
	writers  fifo.Queue[*queues]
	settle   func()
	settling bool

	inbox     []byte
	pieces    [][]byte
	vector    sock.Vector
	envelope  sock.Envelope
	batch     batch
	spare     spares
	lingering map[*linger]struct{}
}

type pendingEvent struct {
	verbs.Event
	// The event is void once one of these is gone.
	subject, listener *identity
	membership        *membership
}

func open(options Provider, host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	if options.PeerToPeer && options.Revision1 {
		return nil, invalid("PeerToPeer needs MPA revision 2; leave out one of it and Revision1")
	}
	if options.SendFirstAfter < 0 {
		return nil, invalid("SendFirstAfter is %v; use zero to wait for the dialler", options.SendFirstAfter)
	}
	s := &stack{
		options:   options,
		host:      host,
		sink:      sink,
		keys:      keyTable{grants: map[uint32]*grant{}},
		qps:       map[uint32]queuePair{},
		inbox:     make([]byte, inboxSize),
		batch:     batch{scratch: make([]byte, 0, scratchSize)},
		lingering: map[*linger]struct{}{},
	}
	s.device.stack = s
	s.settle = s.endTurn
	return s, nil
}

func (s *stack) Devices(result func([]verbs.DeviceInfo, error)) { result(s.listDevices()) }

func (s *stack) listDevices() ([]verbs.DeviceInfo, error) {
	err := s.device.refresh()
	if err != nil {
		return nil, err
	}
	return []verbs.DeviceInfo{s.device.Info()}, nil
}

func (s *stack) NewID(service verbs.Service) (verbs.ID, error) {
	switch service {
	case verbs.Reliable:
		return s.newStreamID(), nil
	case verbs.Datagram:
		return s.newDatagramID(), nil
	}
	return nil, unsupported(fmt.Sprintf("service %d", service))
}

func (s *stack) Close(done func()) {
	for l := range s.lingering {
		l.cutShort()
	}
	s.host.Defer(done)
}

// raise queues an event for the sink.
func (s *stack) raise(event pendingEvent) {
	s.events.Push(event)
	s.settleLater()
}

func (s *stack) settleLater() {
	if !s.settling {
		s.settling = true
		s.host.Defer(s.settle)
	}
}

func (s *stack) endTurn() {
	s.settling = false
	for n := s.writers.Len(); n > 0; n-- {
		q := s.writers.Pop()
		q.scheduled = false
		if q.state == verbs.QPReady {
			q.owner.transmit()
		}
	}
	s.deliver()
}

// deliver passes queued events to the sink. Descriptor callbacks end with it,
// so that what the sink sends in answer leaves in the same turn.
func (s *stack) deliver() {
	for n := 0; s.events.Len() > 0; n++ {
		if n == eventBudget {
			s.settleLater()
			return
		}
		event := s.events.Pop()
		switch {
		case event.subject.state == closed:
		case event.listener != nil && event.listener.state == closed:
			event.ID.Close(func() {})
		case event.membership != nil && event.membership.left:
		default:
			s.sink.CMEvent(event.Event)
		}
	}
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("iwarp: %s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

func unsupported(what string) error {
	return fmt.Errorf("iwarp has no %s: %w", what, errors.ErrUnsupported)
}

func busy(what string, users int) error {
	return fmt.Errorf("iwarp: the %s still has %d users; close them first: %w", what, users, syscall.EBUSY)
}

// statusOf gives an event the errno behind err, or else that of a broken protocol.
func statusOf(err error) int {
	errno, ok := errors.AsType[syscall.Errno](err)
	if ok {
		return -int(errno)
	}
	return -int(syscall.EPROTO)
}

func clamp(n, low, high int) int { return min(max(n, low), high) }
