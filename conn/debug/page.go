package debug

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"strconv"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/sysfs"
)

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	pageStyle string
)

var pageTemplate = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("page").Funcs(template.FuncMap{
		"style": func() template.CSS { return template.CSS(pageStyle) },
		"count": func(n int) string { return grouped(uint64(n)) },
		"size":  func(n int) string { return size(uint64(n)) },
		// A template converts no argument, so the 64-bit counters need their own.
		"count64": grouped,
		"size64":  size,
		"add":     func(a, b int) int { return a + b },
		"add64":   func(a, b uint64) uint64 { return a + b },
		"times":   func(a, b int) int { return a * b },
		"tone":    tone,
		"trouble": sysfs.TroubleOf,
	}).Parse(pageSource))
})

// page is the template's data.
type page struct {
	*report
	Query query
}

func (p page) render(w io.Writer) error { return pageTemplate().Execute(w, p) }

// PageLink leads to another page of the same filter.
func (p page) PageLink(n int) string { return p.Query.Link("page", strconv.Itoa(n)) + "#connections" }

// Range numbers the page's connections among all that match.
func (p page) Range() string {
	before := (p.Page - 1) * p.Query.Limit
	return grouped(uint64(before+1)) + "–" + grouped(uint64(before+len(p.Connections)))
}

// Progress tells how much of a batch has landed.
func (b batch) Progress() string {
	return size(uint64(b.BytesLanded)) + " of " + size(uint64(b.BytesTotal))
}

// Age tells how long ago t was, in its largest unit or two.
func (p page) Age(t time.Time) string {
	const day = 24 * time.Hour
	d := max(0, p.Time.Sub(t))
	switch {
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Milliseconds())
	case d < time.Minute:
		return fmt.Sprintf("%d s", d/time.Second)
	case d < time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	case d < day:
		return fmt.Sprintf("%d h %d min", d/time.Hour, d%time.Hour/time.Minute)
	default:
		return fmt.Sprintf("%d d %d h", d/day, d%day/time.Hour)
	}
}

// tone is the CSS class of a state.
func tone(s fsm.State) string {
	switch s {
	case fsm.Established:
		return "good"
	case fsm.Backoff, fsm.Flushing, fsm.Closed:
		return "bad"
	default:
		return "warn"
	}
}

func grouped(n uint64) string {
	if n < 1000 {
		return strconv.FormatUint(n, 10)
	}
	return fmt.Sprintf("%s,%03d", grouped(n/1000), n%1000)
}

func size(n uint64) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	value, unit := float64(n)/1024, 0
	for ; value >= 1024; unit++ {
		value /= 1024
	}
	return fmt.Sprintf("%.1f %ciB", value, "KMGTPE"[unit])
}
