//go:build linux

package integration

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// traced is a reactor whose spans are kept.
type traced struct {
	*reactor.Reactor
	spans  *tracetest.SpanRecorder
	traces *sdktrace.TracerProvider
}

func newTraced(t *testing.T, options ...sdktrace.TracerProviderOption) traced {
	spans := tracetest.NewSpanRecorder()
	traces := sdktrace.NewTracerProvider(append(options, sdktrace.WithSpanProcessor(spans))...)
	return traced{bed.Reactor(t, reactor.Config{TracerProvider: traces}), spans, traces}
}

func attr(span sdktrace.ReadOnlySpan, key string) string {
	for _, kv := range span.Attributes() {
		if string(kv.Key) == key {
			return kv.Value.String()
		}
	}
	return ""
}

// story tells the ended spans in order: a transition as its event and new state,
// and a phase by its name.
func (r traced) story() string {
	var words []string
	for _, span := range r.spans.Ended() {
		event := attr(span, "rdma.event")
		if event != "" {
			words = append(words, event+":"+attr(span, "rdma.state.to"))
		} else {
			words = append(words, "["+span.Name()+"]")
		}
	}
	return strings.Join(words, " ")
}

func (r traced) wantStory(t *testing.T, parts ...string) {
	t.Helper()
	bed.Idle(t, r.Reactor)
	bed.Until(t, "every span has ended", func() bool { return len(r.spans.Started()) == len(r.spans.Ended()) })
	got, want := r.story(), strings.Join(parts, " ")
	if got != want {
		t.Errorf("spans:\n got %s\nwant %s", got, want)
	}
}

func (r traced) named(t *testing.T, name string) sdktrace.ReadOnlySpan {
	t.Helper()
	spans := r.spans.Ended()
	i := slices.IndexFunc(spans, func(s sdktrace.ReadOnlySpan) bool { return s.Name() == name })
	if i < 0 {
		t.Fatalf("no span %q in %s", name, r.story())
	}
	return spans[i]
}

const (
	attempt   = "Dial:ResolvingAddr AddrResolved:ResolvingRoute RouteResolved:Connecting"
	connected = attempt + " Establish:Established [rdma.connect]"
	accepted  = "Request:Requested Accept:Accepting Establish:Established [rdma.accept]"
	closed    = "Close:Draining Drain:Disconnecting Disconnect:Flushing Release:Closed [rdma.close]"
)

func TestConnectAndCloseAreOneTraceAtBothEnds(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := newTraced(t), newTraced(t)
	serverCfg := conn.Config{}
	serverSide := bed.Record(&serverCfg)
	ln := bed.Listen(t, server.Reactor, serverCfg)
	ctx, caller := client.traces.Tracer("test").Start(bed.Context(t), "caller")
	c, err := conn.Dial(ctx, client.Reactor, ln.Addr().String(), conn.Config{})
	bed.Must(t, err)
	caller.End()
	bed.Receive(t, serverSide.Opened)
	for _, side := range []traced{client, server} {
		open := len(side.spans.Started()) - len(side.spans.Ended())
		if open != 0 {
			t.Errorf("%d spans stay open while the connection does", open)
		}
	}
	bed.Must(t, c.Close())
	client.wantStory(t, connected, "[caller]", closed)
	server.wantStory(t, accepted, closed)

	for _, span := range append(client.spans.Ended(), server.spans.Ended()...) {
		if span.SpanContext().TraceID() != caller.SpanContext().TraceID() || span.Status().Code == codes.Error {
			t.Errorf("span %q is in another trace or failed: %v", span.Name(), span.Status())
		}
	}
	if server.named(t, "rdma.accept").Parent().SpanID() != client.named(t, "rdma.connect").SpanContext().SpanID() {
		t.Error("the accept span is not a child of the connect span")
	}
	established := client.named(t, "Connecting → Established")
	if attr(established, "network.peer.address") != testenv.Addr().String() || attr(established, "network.local.port") == "" || attr(established, "rdma.attempt") != "1" {
		t.Errorf("attributes: %v", established.Attributes())
	}
	if !established.StartTime().Equal(client.named(t, "ResolvingRoute → Connecting").EndTime()) {
		t.Error("a transition does not cover the state that it leaves")
	}
	left := client.named(t, "Established → Draining")
	if attr(left, "rdma.state.duration") == "" || !left.StartTime().Equal(left.EndTime()) {
		t.Error("the time in Established is not an attribute")
	}
}

func TestUnsampledDialLeavesNoSpansAtEitherEnd(t *testing.T) {
	client, server := newTraced(t, sdktrace.WithSampler(sdktrace.NeverSample())), newTraced(t)
	bed.ConnectOn(t, client.Reactor, server.Reactor, conn.Config{}, conn.Config{}).Finish(t)
	client.wantStory(t)
	server.wantStory(t)
}

func TestRefusedDialBacksOffUntilTheServerIsUp(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := newTraced(t), newTraced(t)
	addr := bed.VacantAddr(t, server.Reactor)
	cfg := conn.Config{}
	events := bed.Record(&cfg)
	c, err := conn.Start(bed.Context(t), client.Reactor, addr, cfg)
	bed.Must(t, err)
	const refused = attempt + " Reject:Flushing Wait:Backoff"
	bed.Until(t, "two attempts have failed", func() bool { return strings.Count(client.story(), refused) >= 2 })
	_, err = conn.Listen(server.Reactor, addr, conn.Config{})
	bed.Must(t, err)
	bed.Receive(t, events.Opened)
	bed.Must(t, c.Close())
	failures := strings.Count(client.story(), refused)
	client.wantStory(t, append(slices.Repeat([]string{refused}, failures), connected, closed)...)
	server.wantStory(t, accepted, closed)
	span := client.named(t, "Connecting → Flushing")
	if span.Status().Code != codes.Error || !strings.Contains(attr(span, "rdma.cause"), "REJECTED") {
		t.Errorf("the refusal's span has status %v and attributes %v", span.Status(), span.Attributes())
	}
}

func TestFinalRejectEndsTheDialWithItsReason(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := newTraced(t), newTraced(t)
	ln := bed.Listen(t, server.Reactor, conn.Config{OnRequest: func(r *conn.Request) { _ = r.Reject("no\n\x1b[2Jentry") }})
	_, err := conn.Dial(bed.Context(t), client.Reactor, ln.Addr().String(), conn.Config{})
	rejected := wantAs[*conn.RejectedError](t, err)
	if !rejected.Final || rejected.Reason != "no\n\x1b[2Jentry" {
		t.Errorf("got %+v", rejected)
	}
	if strings.ContainsAny(err.Error(), "\n\x1b") {
		t.Errorf("the peer's control characters reach the message: %q", err)
	}
	client.wantStory(t, attempt, "Reject:Flushing Release:Closed [rdma.connect]")
	server.wantStory(t, "Request:Requested Reject:Flushing Release:Closed [rdma.accept]")
}

func TestCancelledDialEndsAtOnce(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := newTraced(t), newTraced(t)
	ctx, cancel := context.WithCancel(bed.Context(t))
	requests := make(chan *conn.Request, 1)
	ln := bed.Listen(t, server.Reactor, conn.Config{HandshakeTimeout: time.Hour, OnRequest: func(r *conn.Request) {
		requests <- r
		cancel()
	}})
	_, err := conn.Dial(ctx, client.Reactor, ln.Addr().String(), conn.Config{HandshakeTimeout: time.Hour})
	wantIs(t, err, context.Canceled)
	state := wantAs[*conn.DialError](t, err).State
	if state != fsm.Connecting {
		t.Errorf("the dial was cancelled in %s", state)
	}
	client.wantStory(t, attempt, "Cancel:Flushing Release:Closed [rdma.connect]")
	_ = bed.Receive(t, requests).RejectForNow("late")
	bed.Idle(t, server.Reactor)
}
