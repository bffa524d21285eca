// Peer is one end of a scenario. It is built against both the release and the
// working tree, so it may use only what the release exports.
//
//	peer                list the scenarios, each with its wire formats
//	peer SCENARIO       be the server, and print its address
//	peer SCENARIO ADDR  be the client
//
// Each end checks what it receives, and exits at the first difference.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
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

// The exit statuses. A panic has 2.
const (
	failedCall = 1
	wrongData  = 3
	hung       = 4
)

type scenario struct {
	play func(*end)
	// formats names the packages whose wire formats it depends on, the highest first.
	formats      string
	sharedMemory reactor.SharedMemory
}

var scenarios = map[string]scenario{
	"handshake":     {play: handshake, formats: "conn"},
	"small":         {play: small, formats: "conn"},
	"packed":        {play: packed, formats: "conn"},
	"split":         {play: split, formats: "conn"},
	"lent":          {play: lent, formats: "conn"},
	"gathered":      {play: gathered, formats: "conn"},
	"idle":          {play: idle, formats: "conn"},
	"one-sided":     {play: oneSided, formats: "conn"},
	"client-closes": {play: func(e *end) { halfClose(e, !e.isServer()) }, formats: "conn"},
	"server-closes": {play: func(e *end) { halfClose(e, e.isServer()) }, formats: "conn"},
	"abort":         {play: abort, formats: "conn"},
	"tls":           {play: secured, formats: "conn"},
	"resumable":     {play: resumable, formats: "conn"},
	"rings":         {play: rings, formats: "conn", sharedMemory: reactor.SharedMemoryOn},
	"stream":        {play: streams, formats: "conn/stream conn"},
	"calls":         {play: calls, formats: "conn/rpc conn"},
	"grpc":          {play: generatedCalls, formats: "conn/rpc conn/rdmagrpc conn"},
	"transfer":      {play: transfers, formats: "conn/transfer conn"},
	"datagrams":     {play: datagrams, formats: "conn/datagram"},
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
			fmt.Println(name, scenarios[name].formats)
		}
		return
	}
	scenario := scenarios[os.Args[1]]
	expect(scenario.play != nil, "no scenario %q", os.Args[1])
	time.AfterFunc(patience, func() { fail(hung, "still waiting after %v", patience) })

	e, cfg := &end{ctx: context.Background()}, reactor.Config{Provider: iwarp.Provider{}, SharedMemory: scenario.sharedMemory}
	if len(os.Args) > 2 {
		// Unequal buffers make the ends agree on a frame size.
		e.serverAddr, cfg.Pool = os.Args[2], pool.Config{BufferSize: 8 << 10}
	}
	var err error
	e.reactor, err = reactor.New(cfg)
	must(err)
	scenario.play(e)
	must(e.reactor.Shutdown(e.ctx))
}

func announce(addr fmt.Stringer) { fmt.Println("listening on", addr) }

func fail(status int, format string, args ...any) {
	const scenarioDepth = 3
	_ = log.Output(scenarioDepth, fmt.Sprintf(format, args...))
	os.Exit(status)
}

func must(err error) {
	if err != nil {
		fail(failedCall, "%v", err)
	}
}

func expect(ok bool, format string, args ...any) {
	if !ok {
		fail(wrongData, format, args...)
	}
}

func expectError(got, want error) {
	if !errors.Is(got, want) {
		fail(failedCall, "got the error %v, want %v", got, want)
	}
}

func expectBytes(got, want []byte) {
	if !bytes.Equal(got, want) {
		fail(wrongData, "got %d bytes, %.16x; want %d bytes, %.16x", len(got), got, len(want), want)
	}
}

// payload returns bytes that follow from their seed.
func payload(seed, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

// awaitClient waits for the standard input to end, which it does when the client has exited.
func awaitClient() {
	_, err := io.Copy(io.Discard, os.Stdin)
	must(err)
}
