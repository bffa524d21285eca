//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/traffic"
)

const (
	// A passing client makes up to this many exchanges, quickly enough to get rings.
	exchangesPerClient = 300
	exchangePeriod     = 10 * time.Millisecond
	// One exchange in cancelOdds is cancelled, within cancelWithin.
	cancelOdds   = 20
	cancelWithin = time.Millisecond
	// longestDial leaves time for a transfer client, which waits a second for its last link.
	longestDial = 5 * time.Second
)

// user runs the clients of one layer, one after another. Failures come with the kills and
// the cuts, but other bytes than were sent, a breach of the protocol or a hang end the process.
type user struct {
	node   *node
	layer  int
	dial   traffic.DialFunc
	from   *reactor.Reactor
	to     ports
	secure bool
	// counted names what its exchanges count as.
	counted string

	source *rand.ChaCha8
	random *rand.Rand
	buffer []byte
}

// startUsers gives each layer passing clients of the peer, with TLS and without: ordinary,
// paired and plain ones. It also gives it a lasting client of this process's own server.
func (n *node) startUsers(own, theirs ports) {
	var started byte
	start := func(u user, run func(*user)) {
		started++
		u.node, u.source, u.buffer = n, rand.NewChaCha8([32]byte{started}), make([]byte, traffic.MaxSize)
		u.random = rand.New(u.source)
		n.exchanges.expect(u.counted)
		go run(&u)
	}
	for i, l := range traffic.Layers {
		for _, secure := range []bool{false, true} {
			u := user{layer: i, dial: l.Dial, from: n.unpaired, to: theirs, secure: secure, counted: l.Name}
			start(u, (*user).pass)
			u.from, u.counted = n.home, "paired "+l.Name
			start(u, (*user).pass)
			if l.DialPlain != nil {
				u.dial, u.counted = l.DialPlain, "plain "+l.Name
				start(u, (*user).pass)
			}
		}
		start(user{layer: i, dial: l.Dial, from: n.unpaired, to: own, counted: "lasting " + l.Name}, (*user).stay)
	}
}

// pass leaves no client open while the node rests.
func (u *user) pass() {
	for range time.Tick(turnPeriod) {
		u.node.working.Add(1)
		if !u.node.resting.Load() {
			u.withClient(func(client traffic.Client) {
				for range 1 + u.random.IntN(exchangesPerClient) {
					if u.node.resting.Load() || !u.exchange(client) {
						return
					}
				}
			})
		}
		u.node.working.Add(-1)
	}
}

// stay keeps its client while the node rests, so that what grows at either end of one
// connection shows in the figures. It counts as working unless it has a client that works.
func (u *user) stay() {
	u.node.working.Add(1)
	for range time.Tick(turnPeriod) {
		u.withClient(func(client traffic.Client) {
			for u.exchange(client) {
				u.node.working.Add(-1)
				for u.node.resting.Load() {
					time.Sleep(turnPeriod)
				}
				u.node.working.Add(1)
			}
		})
	}
}

func (u *user) withClient(work func(traffic.Client)) {
	name := traffic.Layers[u.layer].Name
	cfg := u.node.config(u.secure, u.random.IntN(2) == 0 && resumes(name))
	ctx, cancel := context.WithTimeout(context.Background(), longestDial)
	defer cancel()
	client, err := u.dial(ctx, u.from, u.to.addr(u.layer+1, u.secure), cfg)
	if err != nil {
		return
	}
	work(client)
	defer u.watch("closing")()
	_ = client.Close()
}

// exchange reports whether the client is still usable.
func (u *user) exchange(client traffic.Client) bool {
	defer u.watch("an exchange")()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if u.random.IntN(cancelOdds) == 0 {
		time.AfterFunc(time.Duration(u.random.Int64N(int64(cancelWithin))), cancel)
	}
	err := client.Exchange(ctx, traffic.Payload(u.source, u.buffer))
	if errors.Is(err, traffic.ErrCorrupt) || errors.Is(err, conn.ErrProtocol) {
		fail(fmt.Errorf("%s: %w", u.counted, err))
	}
	if err == nil {
		u.node.exchanges.add(u.counted)
	}
	time.Sleep(exchangePeriod)
	return err == nil || traffic.Cancelled(err)
}

func (u *user) watch(what string) (stop func() bool) {
	return time.AfterFunc(patience, func() { u.node.hang(fmt.Errorf("%s: %s hung", u.counted, what)) }).Stop
}

func resumes(layer string) bool { return layer != "transfers" }
