package faulttest

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// ErrInjected is the cause of the calls and events that fail by chance.
var ErrInjected = errors.New("injected fault")

// Action is what becomes of one event or completion.
type Action uint8

// The actions. Whatever waits keeps back what follows it on the same ID or work
// queue, except a reordered event.
const (
	// Pass leaves it to the odds.
	Pass Action = iota
	// Fail turns a success into its failure. A failed completion fails its QP.
	Fail
	Drop
	// Delay keeps it for a random time up to Odds.MaxDelay.
	Delay
	Duplicate
	// Reorder keeps it until another has passed it, or for Odds.MaxDelay.
	Reorder
	// Hold keeps it until it is released. Closing a QP releases its completions.
	Hold
)

// Chances are the probabilities of each action. Their sum is at most 1.
type Chances struct {
	Fail, Drop, Delay, Duplicate, Reorder float64
}

// Odds are the faults that come by chance.
type Odds struct {
	// Calls is the probability that a call which sets something up fails, and
	// Posts that a batch of sends or receives does.
	Calls, Posts        float64
	Events, Completions Chances
	// MaxDelay of zero means 10 ms.
	MaxDelay time.Duration
}

// Script directs faults. Its functions run on the loop, and any may be nil.
type Script struct {
	// Call runs before a method that can fail, which then fails with its error.
	// The name is the method's, such as "Connect", and id is nil unless the
	// method belongs to an ID or its QP. It also sees an ID's "Close" and a
	// QP's "Fail", which it cannot stop.
	Call func(s *Stack, name string, id verbs.ID) error
	// These pick the action of what the wrapped provider reports, and may change it.
	Event       func(*Stack, *verbs.Event) Action
	DeviceEvent func(*Stack, *verbs.DeviceEvent) Action
	Completion  func(*Stack, *verbs.Completion) Action
	// Posted sees the requests that a send queue is offered, and Polled each
	// completion as it is handed out.
	Posted func(verbs.QP, []verbs.SendRequest)
	Polled func(verbs.Completion)
	// PostedShared sees the requests that an SRQ is offered, and says whether it gets them.
	PostedShared func([]verbs.ReceiveRequest) bool
	// Registered sees the memory that is registered.
	Registered func(mem []byte, access verbs.Access)
	// Describe changes what a device claims. Queues are then clamped to its
	// limits, and SRQs and windows are refused if it lacks them.
	Describe func(*verbs.DeviceInfo)
	// Blocks makes the calls that can sleep in a driver hold up the loop, as no provider may.
	Blocks bool
	// ReuseNumbers gives each reliable QP the lowest number that is free.
	ReuseNumbers bool
}

func (s *Stack) script() *Script { return s.provider.script.Load() }
func (s *Stack) odds() *Odds     { return s.provider.odds.Load() }

// setUp, post and ask return the error with which a call is to fail, if any.
func (s *Stack) setUp(name string, id verbs.ID) error { return s.ask(name, id, s.odds().Calls) }
func (s *Stack) post(name string, id verbs.ID) error  { return s.ask(name, id, s.odds().Posts) }

func (s *Stack) ask(name string, id verbs.ID, chance float64) (err error) {
	call := s.script().Call
	if call != nil {
		err = call(s, name, id)
	}
	if err == nil && chance > 0 && s.random.Float64() < chance {
		err = fmt.Errorf("%s: %w", name, ErrInjected)
	}
	if err != nil {
		s.provider.injected.Add(1)
	}
	return err
}

// decide asks the script, and then the odds.
func decide[T any](s *Stack, scripted func(*Stack, *T) Action, subject *T, chances Chances) Action {
	action := Pass
	if scripted != nil {
		action = scripted(s, subject)
	}
	if action == Pass && chances != (Chances{}) {
		action = chances.pick(s.random.Float64())
	}
	if action != Pass {
		s.provider.injected.Add(1)
	}
	return action
}

func (c Chances) pick(roll float64) Action {
	for action, chance := range [...]float64{Fail: c.Fail, Drop: c.Drop, Delay: c.Delay, Duplicate: c.Duplicate, Reorder: c.Reorder} {
		roll -= chance
		if roll < 0 {
			return Action(action)
		}
	}
	return Pass
}

// gateFor says how long an action keeps something waiting.
func (s *Stack) gateFor(action Action) gate {
	longest := cmp.Or(s.odds().MaxDelay, 10*time.Millisecond)
	switch action {
	case Delay:
		return gate{due: s.host.Now().Add(1 + time.Duration(s.random.Int64N(int64(longest))))}
	case Reorder:
		return gate{due: s.host.Now().Add(longest), yields: true}
	default:
		return gate{held: action == Hold}
	}
}
