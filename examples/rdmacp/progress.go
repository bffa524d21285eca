//go:build linux

package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

const (
	redrawPeriod = 100 * time.Millisecond
	clearLine    = "\r\x1b[K"
)

func note(text string) { cmdline.Warnf("%s", text) }

// progress draws a bar on standard error, if that is a terminal.
type progress struct {
	first, size int
	began       time.Time
	redraw      *time.Ticker
	terminal    bool
}

func newProgress(first, size int) *progress {
	p := &progress{first, size, time.Now(), time.NewTicker(redrawPeriod), term.IsTerminal(int(os.Stderr.Fd()))}
	p.draw(first)
	return p
}

// wait waits for the first of the reads that follow the bytes written.
func (p *progress) wait(written int, reads []*transfer.Transfer) error {
	for {
		select {
		case <-reads[0].Done():
			return reads[0].Wait()
		case <-p.redraw.C:
		}
		done := written
		for _, r := range reads {
			landed, _ := r.Progress()
			done += int(landed)
		}
		p.draw(done)
	}
}

func (p *progress) draw(done int) {
	if !p.terminal {
		return
	}
	share, rate, left := float64(done)/float64(p.size), float64(done-p.first)/time.Since(p.began).Seconds(), "?"
	if rate > 0 {
		left = time.Duration(float64(p.size-done) / rate * float64(time.Second)).Round(time.Second).String()
	}
	text := fmt.Sprintf(" %3d%%  %9s  %9s/s  %7s left", int(100*share), inUnits(float64(done)), inUnits(rate), left)
	columns, _, err := term.GetSize(int(os.Stderr.Fd()))
	if err != nil || columns == 0 {
		columns = 80
	}
	width := min(50, max(0, columns-len(text)-3))
	filled := int(share * float64(width))
	line := "[" + strings.Repeat("=", filled) + strings.Repeat(" ", width-filled) + "]" + text
	fmt.Fprint(os.Stderr, clearLine, line[:min(len(line), columns-1)])
}

// finish takes the bar away, and returns the time taken.
func (p *progress) finish() time.Duration {
	if p.redraw.Stop(); p.terminal {
		fmt.Fprint(os.Stderr, clearLine)
	}
	return time.Since(p.began)
}

func printLinks(links []transfer.LinkStats, carried map[int]int64, took time.Duration) {
	rate := func(bytes int64) string {
		if took == 0 {
			return inUnits(0)
		}
		return inUnits(float64(bytes) / took.Seconds())
	}
	var total int64
	for i, l := range links {
		line := fmt.Sprintf("link %s: %d bytes, %s/s", l.Addr, carried[i], rate(carried[i]))
		if total += carried[i]; l.Device != "" {
			line += " on " + l.Device
		}
		if l.Err != nil {
			line += fmt.Sprintf("; it is down: %v", l.Err)
		}
		fmt.Println(line)
	}
	fmt.Printf("total: %d bytes in %v, %s/s\n", total, took.Round(time.Millisecond), rate(total))
}

func inUnits(bytes float64) string {
	units := []string{"B", "kB", "MB", "GB", "TB"}
	for bytes >= 1000 && len(units) > 1 {
		bytes, units = bytes/1000, units[1:]
	}
	return fmt.Sprintf("%.1f %s", bytes, units[0])
}
