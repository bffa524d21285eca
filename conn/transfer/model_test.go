//go:build linux

package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

var seeds = flag.Int("seeds", 3, "how many seeds TestAgainstAModel tries")

// Batches that run together each have a stripe of both memories to themselves.
const (
	stripes    = 4
	stripeSize = 256 << 10
)

// model keeps plain copies of the two memories, and applies batches to them with copy.
type model struct {
	*bed
	random                *rand.Rand
	mem                   []byte
	local                 *conn.Region
	wantRemote, wantLocal []byte
	// regions are the same memory, published in the three ways.
	regions []*transfer.Remote

	mu       sync.Mutex
	attempts map[string]*attempt
}

// attempt is one batch, with the real and the modelled memory at its two ends.
type attempt struct {
	batch                       transfer.Batch
	write, cancelled            bool
	destination, wanted, source []byte
	transfer                    *transfer.Transfer
	cancel                      context.CancelFunc
	notices                     int
}

func (a *attempt) eachRange(visit func(got, before, after []byte)) {
	for _, r := range a.batch.Ranges {
		to, from := r.Local, r.Remote
		if a.write {
			to, from = from, to
		}
		visit(a.destination[to:][:r.Length], a.wanted[to:][:r.Length], a.source[from:][:r.Length])
	}
}

func runModel(t *testing.T, s setup, seed uint64, rounds int) {
	m := &model{random: rand.New(rand.NewPCG(seed, 0)), attempts: map[string]*attempt{}}
	s.server.OnNotice = m.notice
	m.bed = newBed(t, s)
	m.mem, m.local = m.memory(1, stripes*stripeSize), m.region(2, stripes*stripeSize)
	m.wantRemote, m.wantLocal = bytes.Clone(m.mem), bytes.Clone(m.local.Bytes())
	for i, cfg := range []transfer.RegionConfig{{SharedKey: true}, {Allow: func(transfer.Peer) conn.Access { return readWrite }}, {Unpinned: true}} {
		m.publish(fmt.Sprint(i), m.mem, cfg)
		m.regions = append(m.regions, m.open(fmt.Sprint(i)))
	}
	for round := range rounds {
		m.round(round)
	}
	testbed.Must(t, m.server.Close())
	testbed.Receive(t, m.server.Done())
	m.compare()
	for _, a := range m.attempts {
		m.checkNotices(a)
	}
}

func (m *model) notice(_ transfer.Peer, notice []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.attempts[string(notice)]
	a.notices++
	a.eachRange(func(got, _, after []byte) {
		if !bytes.Equal(got, after) {
			m.t.Errorf("notice %s came before its bytes", notice)
		}
	})
}

// ranges have distinct destinations in a stripe, which are often adjacent.
func (m *model) ranges(stripe int, write bool) (ranges []transfer.Range) {
	most, from := []int{40, 5000, 40_000, stripeSize}[m.random.IntN(4)], 0
	for to := m.random.IntN(100); to < stripeSize && len(ranges) < 600; {
		length := min(m.random.IntN(most), stripeSize-to)
		if m.random.IntN(3) == 0 || from+length > stripeSize {
			from = m.random.IntN(stripeSize - length + 1)
		}
		r := transfer.Range{Local: stripe*stripeSize + to, Remote: stripe*stripeSize + from, Length: length}
		if write {
			r.Local, r.Remote = r.Remote, r.Local
		}
		ranges, from, to = append(ranges, r), from+length, to+length+m.random.IntN(2)*m.random.IntN(most/4)
	}
	m.random.Shuffle(len(ranges), func(i, j int) { ranges[i], ranges[j] = ranges[j], ranges[i] })
	return ranges
}

func (m *model) begin(round, stripe int) *attempt {
	a := &attempt{write: m.random.IntN(3) > 0, cancelled: m.random.IntN(5) == 0}
	a.batch = transfer.Batch{Local: m.local, Ranges: m.ranges(stripe, a.write)}
	remote := m.regions[m.random.IntN(len(m.regions))]
	start := remote.Read
	a.destination, a.wanted, a.source = m.local.Bytes(), m.wantLocal, m.wantRemote
	if a.write {
		start, a.destination, a.wanted, a.source = remote.Write, m.mem, m.wantRemote, m.wantLocal
	}
	if m.random.IntN(2) == 0 {
		a.batch.Notice = fmt.Appendf(nil, "%d.%d", round, stripe)
		m.mu.Lock()
		m.attempts[string(a.batch.Notice)] = a
		m.mu.Unlock()
	}
	var ctx context.Context
	ctx, a.cancel = context.WithCancel(m.t.Context())
	a.transfer = start(ctx, a.batch)
	return a
}

func (m *model) round(round int) {
	var all []*attempt
	link, fault := m.random.IntN(len(m.addrs)), m.random.IntN(10)
	quiet := fault == 0 && m.proxies != nil
	if quiet {
		m.proxies[link].freeze()
	}
	for stripe := range stripes {
		all = append(all, m.begin(round, stripe))
	}
	for range m.random.IntN(200) {
		runtime.Gosched()
	}
	switch {
	case fault == 1 && m.proxies != nil:
		m.proxies[link].reset()
	case fault == 2:
		for i := range m.addrs {
			m.client.BreakLink(i)
		}
	case fault == 3, fault == 4:
		m.client.BreakLink(link)
	}
	for _, a := range all {
		if a.cancelled {
			a.cancel()
		}
	}
	for _, a := range all {
		m.end(a)
	}
	m.compare()

	// New contents show up a late arrival of the old.
	m.mu.Lock()
	copy(m.wantRemote, testbed.Payload(2*round+3, len(m.mem)))
	copy(m.wantLocal, testbed.Payload(2*round+4, len(m.mem)))
	copy(m.mem, m.wantRemote)
	copy(m.local.Bytes(), m.wantLocal)
	m.mu.Unlock()
	if quiet {
		m.client.BreakLink(link)
		m.proxies[link].thawAndDrain(m.t)
		m.compare()
	}
}

// end applies a batch to the model. Of one that was cancelled, each byte may or may not
// have moved.
func (m *model) end(a *attempt) {
	defer a.cancel()
	err := outcome(m.t, a.transfer)
	if err != nil && (!a.cancelled || !errors.Is(err, context.Canceled)) {
		m.t.Fatal(err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.checkNotices(a)
	a.eachRange(func(got, before, after []byte) {
		if err == nil {
			copy(before, after)
			return
		}
		for i := range got {
			if got[i] == after[i] {
				before[i] = after[i]
			}
		}
	})
}

func (m *model) checkNotices(a *attempt) {
	err, want := a.transfer.Wait(), 0
	if a.batch.Notice != nil && err == nil {
		want = 1
	}
	if a.notices != want && (a.notices > 1 || !errors.Is(err, transfer.ErrInDoubt)) {
		m.t.Fatalf("notice %s was delivered %d times, and its batch returned %v", a.batch.Notice, a.notices, err)
	}
}

func (m *model) compare() {
	m.t.Helper()
	same(m.t, "the server's memory", m.mem, m.wantRemote)
	same(m.t, "the client's memory", m.local.Bytes(), m.wantLocal)
}

func TestAgainstAModel(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for seed := range testbed.Scale(*seeds, 1) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			s := setup{links: 2 + seed%2}
			if !testenv.InGuest() {
				s.proxied, s.client = true, impatient()
			}
			runModel(t, s, uint64(seed), testbed.Scale(25, 8))
		})
	}
}
