package verbstest_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestFabricConforms(t *testing.T) {
	addr := netip.MustParseAddr("192.0.2.1")
	for _, transport := range []verbs.Transport{verbs.RoCE, verbs.IWARP} {
		for seed := range uint64(3) {
			t.Run(fmt.Sprintf("%s/seed%d", transport, seed), func(t *testing.T) {
				f := verbstest.NewFabric(seed)
				verbstest.Run(t, verbstest.Target{Provider: f.AddNode(transport, addr).Provider(), Addr: addr})
				live := f.Live()
				if live != (verbstest.Resources{}) {
					t.Errorf("still open: %+v", live)
				}
			})
		}
	}
}

func fabricWithReactor(t *testing.T) (*verbstest.Fabric, *reactor.Reactor) {
	t.Helper()
	f := verbstest.NewFabric(1)
	r, err := reactor.New(reactor.Config{Provider: f.AddNode(verbs.RoCE, netip.MustParseAddr("192.0.2.1")).Provider()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = r.Close()
		f.Advance(time.Minute)
	})
	return f, r
}

func TestFabricShowsALeakAsABreach(t *testing.T) {
	f, r := fabricWithReactor(t)
	_, err := (*engine.Engine)(r).Hub().Stack().NewID(verbs.Reliable)
	if err != nil || f.Err() != nil {
		t.Fatal(err, f.Err())
	}
	_ = r.Close()
	f.Advance(time.Minute)
	err = f.Err()
	if f.Live() != (verbstest.Resources{IDs: 1}) || err == nil || !strings.Contains(err.Error(), "1 IDs") {
		t.Errorf("got %v, with %+v open", err, f.Live())
	}
}

func TestFabricCountsAMessageThatFindsNoReceive(t *testing.T) {
	f, r := fabricWithReactor(t)
	cfg := conn.Config{Raw: &conn.RawConfig{ReceiveDepth: 1}, OnOpen: (*conn.Conn).Pause}
	_, err := conn.Listen(r, "192.0.2.1:1", cfg)
	if err != nil {
		t.Fatal(err)
	}
	c, err := conn.Dial(t.Context(), r, "192.0.2.1:1", cfg)
	if err != nil {
		t.Fatal(err)
	}
	for _, missed := range []bool{false, true} {
		err := c.Send([]byte("hello"))
		if err != nil {
			t.Fatal(err)
		}
		f.Advance(10 * time.Millisecond)
		if (f.MissedReceives() > 0) != missed {
			t.Errorf("%d messages found no receive; want any: %t", f.MissedReceives(), missed)
		}
	}
}

func TestFabricNamesAMistakeInTheTest(t *testing.T) {
	f, here, elsewhere := verbstest.NewFabric(1), netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	node := f.AddNode(verbs.InfiniBand, here)
	for words, mistake := range map[string]func(){
		"unknown transport":      func() { f.AddNode("Ethernet") },
		"no other device has":    func() { f.AddNode(verbs.RoCE, here) },
		"use a specific address": func() { node.AddDevice(netip.IPv4Unspecified()) },
		"no device at 192.0.2.2": func() { node.RemoveDevice(elsewhere) },
		"cannot raise":           func() { node.Raise(here, verbs.SRQLimit) },
	} {
		t.Run(words, func(t *testing.T) {
			defer func() {
				got := fmt.Sprint(recover())
				if !strings.Contains(got, words) {
					t.Errorf("got %s", got)
				}
			}()
			mistake()
		})
	}
}
