//go:build linux

package debug

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"html"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// startWaiting starts a dial that stays in Backoff once it has failed.
func startWaiting(t testing.TB, r *reactor.Reactor, addr string) *conn.Conn {
	t.Helper()
	c, err := conn.Start(context.Background(), r, addr, conn.Config{
		Backoff: func() backoff.BackOff { return backoff.NewConstantBackOff(time.Hour) },
	})
	bed.Must(t, err)
	return c
}

func awaitBackoff(t testing.TB, c *conn.Conn) {
	t.Helper()
	bed.Until(t, "the dial has failed", func() bool { return c.State() == fsm.Backoff })
}

func TestShowsBothEndsOfAConnection(t *testing.T) {
	testenv.CheckLeaks(t)
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	for range 3 {
		bed.Must(t, p.Client.Send(make([]byte, 1024)))
		bed.Receive(t, p.Server.Messages)
	}
	h, info := patient(p.Client.Reactor(), p.Server.Reactor(), p.Client.Reactor()), p.Client.Info()
	r := fetch(t, h, "")
	if len(r.Reactors) != 2 || len(r.Connections) != 2 || len(r.Reactors[1].Listeners) != 1 {
		t.Fatalf("got %+v", r)
	}
	want(t, "totals", [5]int{r.Version, r.Total, r.States[fsm.Established], r.Matched, r.Pages}, [5]int{1, 2, 2, 2, 1})
	want(t, "listener", r.Reactors[1].Listeners[0], listener{Addr: p.Listener.Addr(), State: "listening", Connections: 1, Accepted: 1})
	for i, own := range r.Reactors {
		want(t, "reactor", fmt.Sprint(own.Index, own.Provider, own.Status, own.Connections), fmt.Sprint(i, testenv.Provider().Name(), "running", 1))
		if !slices.ContainsFunc(own.Devices, func(d device) bool {
			return d.Name == info.Device && d.Transport == info.Transport && d.Ports[0].Active && d.Ports[0].MTU > 0
		}) {
			t.Errorf("no %s among %+v", info.Device, own.Devices)
		}
		if len(own.Pools) != 1 {
			t.Fatalf("pools: %+v", own.Pools)
		}
		u := own.Pools[0]
		if u.Device != info.Device || u.QPs != 1 || u.BufferSize != 4096 ||
			!slices.IsSorted([]int{1, u.Promised, u.Posted, u.InUse, u.Buffers, u.MaxBuffers}) {
			t.Errorf("pool: %+v", u)
		}
	}

	client, server := r.Connections[0], r.Connections[1]
	want(t, "client", fmt.Sprint(client.Reactor, client.Local, client.Remote, client.Target), fmt.Sprint(0, info.Local, info.Remote, p.Listener.Addr().String()))
	want(t, "server", fmt.Sprint(server.Reactor, server.Local, server.Remote, server.Target), fmt.Sprint(1, info.Remote, info.Local, ""))
	want(t, "client's counters", [4]uint64{client.MessagesSent, client.BytesSent, client.MessagesReceived, client.BytesReceived}, [4]uint64{3, 3072})
	want(t, "server's counters", [4]uint64{server.MessagesSent, server.BytesSent, server.MessagesReceived, server.BytesReceived}, [4]uint64{0, 0, 3, 3072})
	if server.Credits < 1 || server.Credits != client.Granted || client.Window < client.Granted {
		t.Errorf("the server has %d credits, and the client granted %d of %d", server.Credits, client.Granted, client.Window)
	}
	for path, c := range map[string]connection{
		"Idle ResolvingAddr ResolvingRoute Connecting Established": client,
		"Idle Requested Accepting Established":                     server,
	} {
		states := []string{string(c.Transitions[0].From)}
		for _, step := range c.Transitions {
			states = append(states, string(step.To))
		}
		want(t, "transitions", strings.Join(states, " "), path)
		last := c.Transitions[len(c.Transitions)-1]
		if !c.Since.Equal(last.At) || c.State != last.To || c.Device != info.Device || c.LastError != "" {
			t.Errorf("got %+v", c)
		}
	}

	wantPhrases(t, body(t, h, ""), "<b>"+info.Device+"</b>", "mapped of at most 512.0 MiB", ">listening<",
		"to</span> <code>"+info.Remote.String(), "from</span> <code>"+info.Local.String(),
		`"Sent">3.0 KiB<`, `"Received">3.0 KiB<`, fmt.Sprintf(`"Credits">%d<`, server.Credits), "Accepting → <b>Established</b>")

	p.Finish(t)
	want(t, "connections after the close", fetch(t, h, "").Total, 0)
	wantPhrases(t, body(t, h, ""), "No connections to show")
}

func TestShowsHowAConnectionIsCarried(t *testing.T) {
	client, server := bed.MutualTLS(t, "server.test")
	client.ServerName = "server.test"
	p := bed.Connect(t, conn.Config{TLS: client, Resume: testenv.Patience}, conn.Config{TLS: server, Resume: testenv.Patience})
	h := patient(p.Client.Reactor())
	r := fetch(t, h, "")
	c := &r.Connections[0]
	want(t, "connection", fmt.Sprintln(c.Provider, c.TLS, c.Resumable), fmt.Sprintln(p.Client.Info().Provider, tls.CipherSuiteName(p.Client.Info().TLS.CipherSuite), true))

	shown := func() string {
		var text strings.Builder
		bed.Must(t, page{&r, query{Limit: defaultLimit}}.render(&text))
		return text.String()
	}
	c.SharedMemory, c.Breaks = false, 0
	wantPhrases(t, shown(), "<span>"+c.Provider+` <span class="dim">by `+c.MadeBy+`</span> <span class="tag">TLS<`, ">resumable<", "<dd>queue pair<", "<dd>"+c.TLS, "Breaks</dt><dd>none")
	c.SharedMemory, c.Breaks, c.SecondsBroken = true, 2, 0.75
	wantPhrases(t, shown(), `"tag">shared memory<`, ">2 breaks<", "<dd>2 (0.750 s in all)")
}

func TestShowsOneSidedTraffic(t *testing.T) {
	p, ctx := bed.Connect(t, conn.Config{}, conn.Config{}), bed.Context(t)
	// Where a Read's destination needs RemoteWrite, this region has it.
	region, err := conn.Register(make([]byte, 8<<10), conn.LocalWrite|conn.RemoteRead|conn.RemoteWrite)
	bed.Must(t, err)
	defer region.Close()
	remote, err := p.Server.Describe(ctx, region.Slice(0, 4<<10))
	bed.Must(t, err)
	for range 2 {
		bed.Must(t, p.Client.Write(ctx, remote, 0, region.Slice(4<<10, 1<<10)))
	}
	bed.Must(t, p.Client.Read(ctx, remote, 0, region.Slice(4<<10, 3<<10)))
	bed.Must(t, p.Client.Send(make([]byte, 2<<10)))
	bed.Receive(t, p.Server.Messages)

	h := patient(p.Client.Reactor())
	c := fetch(t, h, "").Connections[0]
	want(t, "counters", [6]uint64{c.Writes, c.BytesWritten, c.Reads, c.BytesRead, c.Atomics, c.BytesSent}, [6]uint64{2, 2 << 10, 1, 3 << 10, 0, 2 << 10})
	wantPhrases(t, body(t, h, ""), `"Sent">4.0 KiB<`, `"Received">3.0 KiB<`, "Writes</dt><dd>2 (2.0 KiB)", "Reads</dt><dd>1 (3.0 KiB)")
}

func TestCountsClientsOfAnotherProtocol(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	ln := bed.Listen(t, r, conn.Config{})
	_, err := conn.Dial(bed.Context(t), r, ln.Addr().String(), conn.Config{Raw: &conn.RawConfig{}, NoRetry: true})
	if err == nil {
		t.Fatal("a managed listener accepted a raw client")
	}
	wantPhrases(t, body(t, patient(r), "format=json"), `"invalid_clients": 1`)
	wantPhrases(t, body(t, patient(r), ""), `Invalid clients</dt><dd class="bad">1<`)
}

func TestASlowConsumerShowsAtBothEnds(t *testing.T) {
	p := bed.Connect(t, conn.Config{MaxBacklog: 1 << 16}, conn.Config{})
	h := patient(p.Client.Reactor(), p.Server.Reactor())
	p.Server.Pause()
	p.Listener.Pause()
	var r report
	bed.Until(t, "the sender has run out of credits", func() bool {
		_ = p.Client.Send(make([]byte, 3000))
		r = fetch(t, h, "")
		return r.Connections[0].Credits == 0 && r.Connections[0].Backlog > 0 && r.Connections[0].CreditStalls > 0
	})
	want(t, "paused", [2]bool{r.Connections[0].Paused, r.Connections[1].Paused}, [2]bool{false, true})
	want(t, "listener", r.Reactors[1].Listeners[0].State, "paused")
	found := fetch(t, h, "q=PAUSED").Connections
	if len(found) != 1 || found[0].ID != r.Connections[1].ID {
		t.Errorf("a search for paused finds %+v", found)
	}
}

func TestFailedDialsAreBoundedAndNewestFirst(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	reasons := 0
	ln := bed.Listen(t, r, conn.Config{OnRequest: func(q *conn.Request) {
		reasons++
		_ = q.Reject(fmt.Sprint("reason ", reasons))
	}})
	for range 33 {
		_, err := conn.Dial(bed.Context(t), r, ln.Addr().String(), conn.Config{})
		if err == nil {
			t.Fatal("a rejected dial succeeded")
		}
	}
	dials := fetch(t, patient(r), "").Reactors[0].FailedDials
	if len(dials) != 32 {
		t.Fatalf("%d dials are kept", len(dials))
	}
	for i, d := range dials {
		want(t, "dial", d, failedDial{d.At, ln.Addr().String(), fsm.Connecting, 1, fmt.Sprintf(`rejected: "reason %d"`, 33-i)})
	}
}

func TestMarkupStaysText(t *testing.T) {
	const markup = `</bdi><script>alert('x')</script><img src=x onerror=y>&amp;"` + "\n\u202e\xff"
	r := bed.Reactor(t, reactor.Config{})
	ln := bed.Listen(t, r, conn.Config{OnRequest: func(q *conn.Request) { _ = q.RejectForNow(markup) }})
	awaitBackoff(t, startWaiting(t, r, ln.Addr().String()))
	h, quoted := patient(r), "rejected for now: "+strconv.Quote(markup)

	page := body(t, h, "")
	want(t, "copies, as a failed dial and a last error", strings.Count(html.UnescapeString(page), quoted), 2)
	searched := body(t, h, "q="+url.QueryEscape(markup))
	wantPhrases(t, searched, "No connection matches", `value="&lt;/bdi&gt;&lt;script&gt;`)
	for _, text := range []string{page, searched, body(t, h, "format=json"), get(h, "state="+url.QueryEscape(markup)).Body.String()} {
		found := regexp.MustCompile(`<script|<img`).FindString(text)
		if found != "" {
			t.Errorf("%s reached the output", found)
		}
	}
	found := fetch(t, h, "state=backoff")
	want(t, "last error", found.Connections[0].LastError, quoted)
	want(t, "failed dial", found.Reactors[0].FailedDials[0].Error, quoted)
	wantPhrases(t, get(h, "").Header().Get("Content-Security-Policy"), "default-src 'none'")
}

func TestNoKeysOrPayloadsAreShown(t *testing.T) {
	const secret = "a-secret-phrase"
	retained := make(chan *conn.Retained, 1)
	p := bed.Connect(t, conn.Config{PrivateData: []byte(secret)}, conn.Config{
		PrivateData: []byte(secret), OnMessage: func(_ *conn.Conn, m conn.Message) { retained <- m.Retain() },
	})
	p.Client.SetValue(secret)
	bed.Must(t, p.Client.Send([]byte(secret)))
	defer bed.Receive(t, retained).Release()
	region, err := conn.Register([]byte(secret), conn.RemoteRead)
	bed.Must(t, err)
	defer region.Close()
	d, err := p.Client.Describe(bed.Context(t), region.All())
	bed.Must(t, err)

	h := patient(p.Client.Reactor(), p.Server.Reactor())
	r := fetch(t, h, "")
	if r.Reactors[0].Pools[0].Regions != 1 || r.Connections[1].Retained < len(secret) {
		t.Fatalf("the region and the message are not counted: %+v", r)
	}
	hidden := []string{secret, hex.EncodeToString([]byte(secret)), base64.StdEncoding.EncodeToString([]byte(secret)), fmt.Sprint(d.Addr), fmt.Sprintf("%x", d.Addr)}
	for _, format := range []string{"format=html", "format=json"} {
		text := body(t, h, format)
		for _, word := range hidden {
			if strings.Contains(text, word) {
				t.Errorf("%s shows %s", format, word)
			}
		}
	}

	// A key can be too short to search for. But the manual names each field of a
	// connection, so none can be added unnoticed.
	var raw struct{ Connections []map[string]json.RawMessage }
	bed.Must(t, json.Unmarshal([]byte(body(t, h, "format=json")), &raw))
	manual, err := os.ReadFile("../../docs/telemetry.md")
	bed.Must(t, err)
	for field := range raw.Connections[0] {
		if !strings.Contains(string(manual), "`"+field+"`") {
			t.Errorf("the manual does not name the field %s", field)
		}
	}
}

func TestClosedAndStuckReactorsSpareTheOthers(t *testing.T) {
	testenv.CheckLeaks(t)
	closed, stuck := bed.Reactor(t, reactor.Config{}), bed.Reactor(t, reactor.Config{})
	bed.Must(t, closed.Shutdown(bed.Context(t)))
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	h := patient(closed, stuck, p.Client.Reactor())
	h.probes[1].timeout = 10 * time.Millisecond
	release := make(chan struct{})
	bed.Must(t, stuck.Post(func() { <-release }))

	for range 3 {
		r := fetch(t, h, "")
		want(t, "statuses", fmt.Sprintln(r.Reactors[0].Status, r.Reactors[1].Status, r.Reactors[2].Status, len(r.Connections)), "closed stuck running 1\n")
	}
	wantPhrases(t, body(t, h, ""), "has been closed", "did not answer within 10ms", p.Listener.Addr().String())

	close(release)
	h.probes[1].timeout = testenv.Patience
	want(t, "status once released", fetch(t, h, "").Reactors[1].Status, "running")
}
