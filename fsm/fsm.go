// Package fsm holds the tables of states and events that drive connections and
// multicast memberships. It does no I/O: the owner of a [Current] fires an event
// and then acts on the transition that comes back.
package fsm

import (
	"context"
	"fmt"
	"slices"
	"strings"

	looplab "github.com/looplab/fsm"
)

// State is a stage in the life of a connection or membership.
type State string

// Event is something that can move one from a state to the next.
type Event string

// Transition is one arrow of a table.
type Transition struct {
	From  State
	Event Event
	To    State
}

// Table gives every pair of state and event an outcome.
type Table struct{ rows []row }

// row is what one state does with each event: it either moves or is listed as
// ignoring it, so that adding an event forces a decision in every state.
type row struct {
	state   State
	moves   []move
	ignores []Event
}

type move struct {
	to State
	on []Event
}

func to(state State, on ...Event) move { return move{state, on} }

// Transitions lists the table's arrows. Every other pair is ignored.
func (t *Table) Transitions() []Transition {
	var all []Transition
	for _, r := range t.rows {
		for _, m := range r.moves {
			for _, event := range m.on {
				all = append(all, Transition{r.state, event, m.to})
			}
		}
	}
	return all
}

// Diagram draws the table in Mermaid.
func (t *Table) Diagram() string {
	var b strings.Builder
	fmt.Fprintf(&b, "stateDiagram-v2\n    [*] --> %s\n", Idle)
	for _, r := range t.rows {
		for _, m := range r.moves {
			labels := make([]string, len(m.on))
			for i, event := range m.on {
				labels[i] = string(event)
			}
			fmt.Fprintf(&b, "    %s --> %s: %s\n", r.state, m.to, strings.Join(labels, ", "))
		}
	}
	fmt.Fprintf(&b, "    %s --> [*]\n", Closed)
	return b.String()
}

// Current is where one connection or membership stands. It starts in Idle, and
// only [Machine.Fire] changes it.
type Current struct{ state State }

// State returns the current state.
func (c Current) State() State {
	if c.state == "" {
		return Idle
	}
	return c.state
}

// In reports whether the current state is one of those given.
func (c Current) In(states ...State) bool { return slices.Contains(states, c.State()) }

// Machine runs a table for any number of [Current] values on one goroutine.
// Sharing it saves the 11 KB that a looplab machine costs.
type Machine struct{ machine *looplab.FSM }

// NewMachine returns a machine for the table.
func NewMachine(t *Table) *Machine {
	var events looplab.Events
	for _, tr := range t.Transitions() {
		events = append(events, looplab.EventDesc{Name: string(tr.Event), Src: []string{string(tr.From)}, Dst: string(tr.To)})
	}
	return &Machine{looplab.NewFSM(string(Idle), events, nil)}
}

// Fire applies an event, and reports false if the state ignores it.
func (m *Machine) Fire(c *Current, event Event) (Transition, bool) {
	from := c.State()
	m.machine.SetState(string(from))
	// A cancelled context would wedge the shared machine for every later event.
	if m.machine.Event(context.Background(), string(event)) != nil {
		return Transition{}, false
	}
	c.state = State(m.machine.Current())
	return Transition{from, event, c.state}, true
}
