//go:build linux

package integration

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/badlink"
	"github.com/rdmareactor/rdmareactor/tests/internal/traffic"
)

var (
	crowdScenes  = flag.Int("scenes", 12, "how many random scenes a crowd goes through")
	crowdClients = flag.Int("clients", 8, "how many clients such a crowd has")
)

// ending is the graceful way in which a scene ends, with its clients at work.
type ending string

const (
	serverShutsDown ending = "shutdown"
	serverDrains    ending = "server"
	clientDrains    ending = "client"
	bothDrain       ending = "both"
)

// scene is a combination under a crowd, on a link that may be bad.
type scene struct {
	combination
	link badlink.Conditions
	// breaks has the link reset once before the ending.
	breaks bool
	ending ending
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func randomScene(random *rand.Rand, layer string) scene {
	const resend = 30 * time.Millisecond
	s := scene{
		combination: oneOf(random, combinations([]string{layer}, onlyProvider, pairedPorts)...),
		link:        badlink.Conditions{Delay: oneOf(random, 0, time.Millisecond, 5*time.Millisecond), Loss: oneOf(random, 0, 0.03), Resend: resend},
		breaks:      random.IntN(3) == 0,
		ending:      oneOf(random, serverShutsDown, serverDrains, clientDrains, bothDrain),
	}
	s.resume = s.resume && s.refusal() == ""
	return s
}

// Clients keep coming, working, cancelling and going until the ending. None may fail without
// a cause or see a wrong byte, and the ending must lose nothing and leave nothing behind.
func TestCombinationsUnderACrowdOnABadLinkEndGracefully(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for n := range bed.Scale(*crowdScenes, 4) {
		source := newSource(*seed, n)
		sc := randomScene(rand.New(source), traffic.Layers[n%len(traffic.Layers)].Name)
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			t.Logf("%+v", sc)
			testenv.CheckLeaks(t)
			c := &crowd{setup: newSetup(t, sc.combination, sc.link), scene: sc, exchanges: make([]atomic.Int64, *crowdClients)}
			c.play(rand.New(source))
		})
	}
}

type crowd struct {
	*setup
	scene     scene
	addr      string
	exchanges []atomic.Int64
	// broken and ending are set before the events that excuse a failure.
	broken, ending atomic.Bool
}

func (c *crowd) play(random *rand.Rand) {
	layer := traffic.Named(c.scene.layer)
	server, err := layer.Serve(c.server, testenv.HostPort(0), c.serverCfg, takesPlain(layer))
	bed.Must(c.t, err)
	c.addr = server.Addr
	// The relay cannot carry the traffic of a kernel device.
	if c.scene.provider != pairedPorts && !testenv.InGuest() {
		relay, err := c.link.Relay(server.Addr)
		bed.Must(c.t, err)
		c.addr = relay.String()
	}
	// A connection whose server has gone keeps trying for that long.
	c.clientCfg.OnResume, c.clientCfg.Resume = nil, c.clientCfg.Resume/2

	dialling, stopDialling := context.WithCancel(context.Background())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stopDialling()
	defer c.ending.Store(true)
	for i := range *crowdClients {
		source, plain := newSource(random.Uint64(), i), i%4 == 3 && takesPlain(layer)
		clients.Go(func() { c.visit(dialling, layer, plain, source, &c.exchanges[i]) })
	}
	c.letWork()
	if c.scene.breaks {
		c.broken.Store(true)
		c.link.Break()
		c.letWork()
	}
	c.ending.Store(true)
	err = c.end(server)
	// A transfer client aborts a link that is late, holds up a cancelled batch or is still
	// opening at Close. Its server counts that as a failed connection.
	linkDropped := c.scene.layer == "transfers" && errors.Is(err, conn.ErrPeerDisconnected)
	// The server may not have heard of every connection that the break has ended.
	if errors.Is(err, context.DeadlineExceeded) || (err != nil && !c.scene.breaks && !linkDropped) {
		c.t.Errorf("the ending returned %v", err)
	}
}

// letWork waits for each client's second exchange from now, which began after this call.
func (c *crowd) letWork() {
	goals := make([]int64, len(c.exchanges))
	for i := range goals {
		goals[i] = c.exchanges[i].Load() + 2
	}
	for i, goal := range goals {
		bed.Until(c.t, "every client has made progress", func() bool { return c.exchanges[i].Load() >= goal })
	}
}

func (c *crowd) end(server traffic.Server) error {
	ctx := bed.Context(c.t)
	switch c.scene.ending {
	case serverShutsDown:
		return server.Shutdown(ctx)
	case serverDrains:
		return c.server.Drain(ctx)
	case clientDrains:
		return c.client.Drain(ctx)
	default:
		result := make(chan error)
		go func() { result <- c.client.Drain(ctx) }()
		return errors.Join(c.server.Drain(ctx), <-result)
	}
}

// visit runs one client after another.
func (c *crowd) visit(dialling context.Context, layer traffic.Layer, plain bool, source *rand.ChaCha8, exchanges *atomic.Int64) {
	dial := layer.Dial
	if plain {
		dial = layer.DialPlain
	}
	survivesBreak := !plain && (c.scene.resume || c.scene.layer == "transfers")
	for !c.ending.Load() {
		client, err := dial(dialling, c.client, c.addr, c.clientCfg)
		connected := err == nil
		if connected {
			err = errors.Join(c.work(client, source, exchanges), client.Close())
		}
		excused := c.ending.Load() || (c.broken.Load() && (!connected || !survivesBreak))
		if errors.Is(err, traffic.ErrCorrupt) || errors.Is(err, conn.ErrProtocol) || errors.Is(err, context.DeadlineExceeded) || (err != nil && !excused) {
			c.t.Errorf("a client, plain %v: %v", plain, err)
		}
	}
}

// work cancels a few of its exchanges midway.
func (c *crowd) work(client traffic.Client, source *rand.ChaCha8, exchanges *atomic.Int64) error {
	random, buffer := rand.New(source), make([]byte, traffic.MaxSize)
	for range 1 + random.IntN(12) {
		ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
		cancels := random.IntN(6) == 0
		if cancels {
			time.AfterFunc(time.Duration(random.Int64N(int64(time.Millisecond+6*c.scene.link.Delay))), cancel)
		}
		err := client.Exchange(ctx, traffic.Payload(source, buffer))
		cancel()
		if err != nil && (!cancels || !traffic.Cancelled(err)) {
			return err
		}
		exchanges.Add(1)
	}
	return nil
}
