//go:build linux

package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

const (
	redrawPeriod = 100 * time.Millisecond
	clearLine    = "\r\x1b[K"
)

// meter measures the whole copy, and draws one bar for it if standard error is a terminal.
type meter struct {
	client *transfer.Client

	mu sync.Mutex
	// start sets these. redraw is nil while there is no bar.
	total  int64
	began  time.Time
	before []transfer.LinkStats
	redraw *time.Timer
	// landed counts the bytes of the batches that are no longer active.
	landed int64
	active map[*transfer.Transfer]struct{}
}

func newMeter(c *transfer.Client) *meter {
	return &meter{client: c, began: time.Now(), before: c.Links(), active: map[*transfer.Transfer]struct{}{}}
}

// start is told how many bytes are to be fetched.
func (m *meter) start(total int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.total, m.began, m.before = total, time.Now(), m.client.Links()
	if total == 0 || !term.IsTerminal(int(os.Stderr.Fd())) {
		return
	}
	m.draw()
	m.redraw = time.AfterFunc(redrawPeriod, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.redraw != nil {
			m.draw()
			m.redraw.Reset(redrawPeriod)
		}
	})
}

// wait is Transfer.Wait for a batch that counts.
func (m *meter) wait(t *transfer.Transfer) error {
	m.mu.Lock()
	m.active[t] = struct{}{}
	m.mu.Unlock()
	err := t.Wait()
	landed, _ := t.Progress()
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.active, t)
	m.landed += landed
	return err
}

func (m *meter) draw() {
	done := m.landed
	for t := range m.active {
		landed, _ := t.Progress()
		done += landed
	}
	done = min(done, m.total)
	share, rate, left := float64(done)/float64(m.total), float64(done)/time.Since(m.began).Seconds(), "?"
	if rate > 0 {
		left = time.Duration(float64(m.total-done) / rate * float64(time.Second)).Round(time.Second).String()
	}
	text := fmt.Sprintf(" %3d%%  %9s  %9s/s  %7s left", int(100*share), inUnits(float64(done)), inUnits(rate), left)
	columns, _, err := term.GetSize(int(os.Stderr.Fd()))
	if err != nil || columns == 0 {
		columns = 80
	}
	width := min(50, max(0, columns-len(text)-3))
	filled := min(max(0, int(share*float64(width))), width)
	line := "[" + strings.Repeat("=", filled) + strings.Repeat(" ", width-filled) + "]" + text
	fmt.Fprint(os.Stderr, clearLine, line[:min(len(line), columns-1)])
}

// note prints a line above the bar.
func (m *meter) note(format string, args ...any) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.redraw != nil {
		fmt.Fprint(os.Stderr, clearLine)
	}
	cmdline.Warnf(format, args...)
}

// stop takes the bar away.
func (m *meter) stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.redraw != nil {
		m.redraw.Stop()
		m.redraw = nil
		fmt.Fprint(os.Stderr, clearLine)
	}
}

// summarize prints what each link has carried since start.
func (m *meter) summarize(to io.Writer) {
	m.stop()
	took := time.Since(m.began)
	var total int64
	for i, l := range m.client.Links() {
		if l.PortPair != 0 && l.Device == "" {
			// No cable joins that pair of ports.
			continue
		}
		carried := l.BytesRead - m.before[i].BytesRead
		total += carried
		line := fmt.Sprintf("link %s: %d bytes, %s/s", l.Addr, carried, inUnits(float64(carried)/took.Seconds()))
		if l.Device != "" {
			line += " on " + l.Device
		}
		if l.Err != nil {
			line += fmt.Sprintf("; it is down: %v", l.Err)
		}
		fmt.Fprintln(to, line)
	}
	fmt.Fprintf(to, "total: %d bytes in %v, %s/s\n", total, took.Round(time.Millisecond), inUnits(float64(total)/took.Seconds()))
}

func inUnits(bytes float64) string {
	units := []string{"B", "kB", "MB", "GB", "TB"}
	for bytes >= 1000 && len(units) > 1 {
		bytes, units = bytes/1000, units[1:]
	}
	return fmt.Sprintf("%.1f %s", bytes, units[0])
}
