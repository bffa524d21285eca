package fsm

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

var tables = map[string]*Table{"architecture.md": Connection(), "datagrams.md": Membership()}

func (r row) events() []Event {
	events := slices.Clone(r.ignores)
	for _, m := range r.moves {
		events = append(events, m.on...)
	}
	slices.Sort(events)
	return events
}

func TestEveryPairOfStateAndEventHasOneOutcome(t *testing.T) {
	for _, table := range tables {
		machine, all := NewMachine(table), slices.Compact(table.rows[0].events())
		for _, r := range table.rows {
			if !slices.Equal(r.events(), all) {
				t.Errorf("%s decides %v, want each of %v once", r.state, r.events(), all)
			}
			for _, event := range r.ignores {
				c := Current{r.state}
				_, moved := machine.Fire(&c, event)
				if moved || c.State() != r.state {
					t.Errorf("%s does not ignore %s", r.state, event)
				}
			}
		}
		for _, want := range table.Transitions() {
			c := Current{want.From}
			got, _ := machine.Fire(&c, want.Event)
			if got != want || c.State() != want.To {
				t.Errorf("got %v, want %v", got, want)
			}
		}
	}
}

func TestEveryStateLeadsToClosed(t *testing.T) {
	for _, table := range tables {
		leads := map[State]bool{Closed: true}
		for range table.rows {
			for _, tr := range table.Transitions() {
				leads[tr.From] = leads[tr.From] || leads[tr.To]
			}
		}
		for _, r := range table.rows {
			if !leads[r.state] {
				t.Errorf("%s is a dead end", r.state)
			}
		}
	}
}

func TestManualShowsTheTables(t *testing.T) {
	for page, table := range tables {
		text, err := os.ReadFile("../docs/" + page)
		if err != nil || !strings.Contains(string(text), "```mermaid\n"+table.Diagram()+"```") {
			t.Errorf("docs/%s (%v) needs this diagram:\n%s", page, err, table.Diagram())
		}
	}
}

func Example() {
	machine := NewMachine(Connection())
	var c Current
	for _, event := range []Event{Dial, Establish, Timeout, Wait} {
		_, moved := machine.Fire(&c, event)
		fmt.Println(event, moved, c.State())
	}
	// Output:
	// Dial true ResolvingAddr
	// Establish false ResolvingAddr
	// Timeout true Flushing
	// Wait true Backoff
}
