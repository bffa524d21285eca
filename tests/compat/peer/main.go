// Peer is one end of a scenario. It is built against both the release and the
// working tree, so it may use only what the release exports.
//
//	peer                list the scenarios
//	peer SCENARIO       be the server, and print its address
//	peer SCENARIO ADDR  be the client
//
// Each end checks what it receives, and exits with 1 at the first difference.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

const (
	listenAddr = "127.0.0.1:0"
	patience   = 50 * time.Second
)

var scenarios = map[string]func(*end){
	"handshake":     handshake,
	"small":         small,
	"packed":        packed,
	"split":         split,
	"lent":          lent,
	"gathered":      gathered,
	"idle":          idle,
	"one-sided":     oneSided,
	"client-closes": func(e *end) { halfClose(e, !e.isServer()) },
	"server-closes": func(e *end) { halfClose(e, e.isServer()) },
	"abort":         abort,
	"stream":        streams,
	"calls":         calls,
	"datagrams":     datagrams,
}

// end is this process's side of a scenario.
type end struct {
	ctx     context.Context
	reactor *reactor.Reactor
	// serverAddr is empty on the server.
	serverAddr string
}

func (e *end) isServer() bool { return e.serverAddr == "" }

// seeds gives each direction its own bytes.
func (e *end) seeds() (ours, theirs int) {
	if e.isServer() {
		return 1 << 20, 2 << 20
	}
	return 2 << 20, 1 << 20
}

func main() {
	log.SetFlags(log.Lshortfile)
	if len(os.Args) == 1 {
		for _, name := range slices.Sorted(maps.Keys(scenarios)) {
			fmt.Println(name)
		}
		return
	}
	scenario := scenarios[os.Args[1]]
	expect(scenario != nil, "no scenario %q", os.Args[1])
	time.AfterFunc(patience, func() { log.Fatalf("still waiting after %v", patience) })

	e, cfg := &end{ctx: context.Background()}, reactor.Config{Provider: iwarp.Provider{}}
	if len(os.Args) > 2 {
		// Unequal buffers make the ends agree on a frame size.
		e.serverAddr, cfg.Pool = os.Args[2], pool.Config{BufferSize: 8 << 10}
	}
	var err error
	e.reactor, err = reactor.New(cfg)
	must(err)
	scenario(e)
	must(e.reactor.Shutdown(e.ctx))
}

func announce(addr fmt.Stringer) { fmt.Println("listening on", addr) }

func fail(format string, args ...any) {
	const scenarioDepth = 3
	_ = log.Output(scenarioDepth, fmt.Sprintf(format, args...))
	os.Exit(1)
}

func must(err error) {
	if err != nil {
		fail("%v", err)
	}
}

func expect(ok bool, format string, args ...any) {
	if !ok {
		fail(format, args...)
	}
}

func expectError(got, want error) {
	if !errors.Is(got, want) {
		fail("got the error %v, want %v", got, want)
	}
}

func expectBytes(got, want []byte) {
	if !bytes.Equal(got, want) {
		fail("got %d bytes, %.16x; want %d bytes, %.16x", len(got), got, len(want), want)
	}
}

// payload returns bytes that follow from their seed.
func payload(seed, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}
