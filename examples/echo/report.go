package main

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/examples/internal/waterfall"
)

// result is what a finished load measured.
type result struct {
	plan
	elapsed time.Duration
	latency histogram
}

func (r *result) perSecond() float64 {
	if r.elapsed == 0 {
		return 0
	}
	return float64(r.total()) / r.elapsed.Seconds()
}

func (r *result) roundTrip() string {
	return fmt.Sprintf("p50 %s, p99 %s", waterfall.Duration(r.latency.quantile(0.5)), waterfall.Duration(r.latency.quantile(0.99)))
}

func (r *result) writeText(w io.Writer) error {
	_, err := fmt.Fprintf(w, "echoed      %d messages of %d bytes in %s, every byte verified\nround trip  %s\nthroughput  %.0f messages/s, %.1f MB/s each way\n",
		r.total(), r.size, waterfall.Duration(r.elapsed), r.roundTrip(), r.perSecond(), r.perSecond()*float64(r.size)/1e6)
	return err
}

func (r *result) writeJSON(w io.Writer, first conn.Info) error {
	var fallback string
	if first.Fallback != nil {
		fallback = first.Fallback.Error()
	}
	micros := func(q float64) float64 { return float64(r.latency.quantile(q)) / float64(time.Microsecond) }
	return json.NewEncoder(w).Encode(struct {
		Messages  int64   `json:"messages"`
		P50       float64 `json:"p50_us"`
		P99       float64 `json:"p99_us"`
		PerSecond float64 `json:"msgs_per_s"`
		Provider  string  `json:"provider,omitempty"`
		Fallback  string  `json:"fallback,omitempty"`
	}{r.total(), micros(0.5), micros(0.99), math.Round(r.perSecond()*1000) / 1000, first.Provider, fallback})
}

// progress is a line on standard error that rewrites itself, if that is a terminal.
type progress struct{ visible bool }

func newProgress() progress { return progress{term.IsTerminal(int(os.Stderr.Fd()))} }

func (p progress) show(format string, args ...any) {
	if p.visible {
		fmt.Fprintf(os.Stderr, "\r\x1b[K"+format, args...)
	}
}

func (p progress) count(done, total int64) {
	const width = 30
	share := float64(done) / float64(total)
	filled := int(share * width)
	p.show("%s%s %3d%%  %d of %d", strings.Repeat("█", filled), strings.Repeat("░", width-filled), int(100*share), done, total)
}

func (p progress) clear() { p.show("") }
