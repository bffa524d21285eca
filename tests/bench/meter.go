//go:build linux

package main

import (
	"sync/atomic"
	"time"
)

// meter counts a client's operations, from any goroutine.
type meter struct {
	done   atomic.Int64
	failed chan error
}

func newMeter() *meter { return &meter{failed: make(chan error, 1)} }

func (m *meter) check(err error) bool {
	if err != nil {
		select {
		case m.failed <- err:
		default:
		}
	}
	return err == nil
}

// repeat runs op over and over in each of width goroutines.
func (m *meter) repeat(width int, op func() error) *meter {
	for range width {
		go func() {
			for m.check(op()) {
				m.done.Add(1)
			}
		}()
	}
	return m
}

// measure lets the work warm up for a quarter of length, and then times it.
func (m *meter) measure(length time.Duration) (outcome, error) {
	if err := m.wait(length / 4); err != nil {
		return outcome{}, err
	}
	start, before := time.Now(), m.done.Load()
	err := m.wait(length)
	return outcome{PerSecond: float64(m.done.Load()-before) / time.Since(start).Seconds()}, err
}

func (m *meter) wait(d time.Duration) error {
	select {
	case err := <-m.failed:
		return err
	case <-time.After(d):
		return nil
	}
}
