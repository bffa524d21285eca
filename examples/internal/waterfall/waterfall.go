// Package waterfall draws the trace of one connection, seen from both its ends.
package waterfall

import (
	"fmt"
	"slices"
	"time"
)

// Span is what a waterfall needs of a span.
type Span struct {
	Name       string
	ID, Parent string
	Start, End time.Time
}

// Section is the opening or the closing. Each has its own time axis, because the
// connection's life between them would dwarf both.
type Section struct {
	Title  string
	Length time.Duration
	Rows   []Row
}

// Row is one span on a section's axis.
type Row struct {
	Name string
	// Side is "client" or "server".
	Side string
	// Phase marks a span that holds the transitions in the rows after it.
	Phase          bool
	Offset, Length time.Duration
}

// Arrange lays out spans that are given in the order in which they ended.
func Arrange(spans []Span) []Section {
	find := func(match func(Span) bool) Span {
		i := slices.IndexFunc(spans, match)
		if i >= 0 {
			return spans[i]
		}
		return Span{}
	}
	child := func(parent Span, name string) Span {
		return find(func(s Span) bool { return s.Name == name && s.Parent == parent.ID })
	}
	connect := find(func(s Span) bool { return s.Name == "rdma.connect" })
	// Of a race's attempts, the one that has won is the one that is closed.
	race := child(connect, "rdma.race")
	accept := find(func(s Span) bool {
		won := race.ID != "" && s.Parent == race.ID && child(s, "rdma.close").ID != ""
		return s.Name == "rdma.accept" && (s.Parent == connect.ID || won)
	})
	sections := []Section{
		section("opening", spans, connect, accept),
		section("closing", spans, child(connect, "rdma.close"), child(accept, "rdma.close")),
	}
	return slices.DeleteFunc(sections, func(s Section) bool { return s.Rows == nil })
}

func section(title string, spans []Span, client, server Span) Section {
	s, origin := Section{Title: title}, client.Start
	if origin.IsZero() || server.ID != "" && server.Start.Before(origin) {
		origin = server.Start
	}
	add := func(span Span, side string, phase bool) {
		s.Rows = append(s.Rows, Row{span.Name, side, phase, span.Start.Sub(origin), span.End.Sub(span.Start)})
		s.Length = max(s.Length, span.End.Sub(origin), 1)
	}
	for i, phase := range []Span{client, server} {
		if phase.ID == "" {
			continue
		}
		side := []string{"client", "server"}[i]
		add(phase, side, true)
		for _, span := range spans {
			if span.Parent == phase.ID && span.Name != "rdma.accept" && span.Name != "rdma.close" {
				add(span, side, false)
			}
		}
	}
	return s
}

// Duration prints about three digits, in the unit that suits them.
func Duration(d time.Duration) string {
	value, unit := d.Seconds(), "s"
	if d < time.Millisecond {
		value, unit = value*1e6, "µs"
	} else if d < time.Second {
		value, unit = value*1e3, "ms"
	}
	switch {
	case value >= 100 || d == 0:
		return fmt.Sprintf("%.0f %s", value, unit)
	case value >= 10 || unit == "µs":
		return fmt.Sprintf("%.1f %s", value, unit)
	}
	return fmt.Sprintf("%.2f %s", value, unit)
}
