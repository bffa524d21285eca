//go:build linux

package main

import (
	"errors"
	"fmt"
	"sync"
)

// tally counts the uses of each feature.
type tally struct {
	mu     sync.Mutex
	counts map[string]int64
}

func (t *tally) expect(features ...string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int64{}
	}
	for _, feature := range features {
		t.counts[feature] += 0
	}
}

func (t *tally) add(feature string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[feature]++
}

func (t *tally) total() (sum int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, count := range t.counts {
		sum += count
	}
	return sum
}

// unused reports the features that a run was too short, or too broken, to reach.
func (t *tally) unused() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for feature, count := range t.counts {
		if count == 0 {
			err = errors.Join(err, fmt.Errorf("nothing used %s", feature))
		}
	}
	return err
}
