//go:build linux

package simulated

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/debug"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	output "github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// withoutDevice is a host that has only the embedded provider.
func (s *dialSite) withoutDevice(n int) dialHost {
	return dialHost{s.AddNode(verbs.RoCE), s.AddNode(verbs.IWARP, ip(n))}
}

func TestADialUsesRDMAWhereverItCan(t *testing.T) {
	s := newDialSite(t)
	client := s.start(s.host(100).both())
	s.serve(s.start(s.host(1).both()), ":1", conn.Config{}, accept)
	s.serve(s.start(s.host(2).rdma()), ":1", conn.Config{}, accept)
	s.serve(s.start(s.host(3).embedded()), ":1", conn.Config{}, accept)
	for _, list := range []string{at(1), at(2), at(3, 1)} {
		o := s.dial(client, list, conn.Config{NoRetry: true})
		o.wantOpen(t, "ibv", 0)
		if o.Info().Fallback != nil {
			t.Errorf("%s: %v", list, o.Info().Fallback)
		}
	}
	for addr, c := range map[string]struct {
		from *reactor.Reactor
		why  error
	}{at(3): {client, syscall.ECONNREFUSED}, at(1): {s.start(s.withoutDevice(101).both()), verbs.ErrNoDevice}} {
		o := s.dial(c.from, addr, conn.Config{NoRetry: true})
		o.wantOpen(t, "iwarp", 0)
		if !errors.Is(o.Info().Fallback, c.why) {
			t.Errorf("the reason is %v, want %v", o.Info().Fallback, c.why)
		}
	}
}

func TestAFallbackIsAnnouncedAndRememberedForAWhile(t *testing.T) {
	s := newDialSite(t)
	h, near := s.host(1), s.host(100)
	srv := s.serve(s.start(h.both()), ":1", conn.Config{}, accept)
	var log strings.Builder
	spans, meters := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader()
	client := s.startWith(reactor.Config{
		Provider: near.both(), Logger: slog.New(slog.NewTextHandler(&log, nil)),
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)), MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(meters)),
	})
	s.Cut(h.roce, near.roce)
	first := s.dial(client, at(1), conn.Config{})
	first.wantOpen(t, "iwarp", attemptDelay)
	why := first.Info().Fallback.Error()
	output.Contains(t, why, "ibv: no answer", "250ms")
	shown := statusOf(t, client).Connections[0]
	if shown.Provider != "iwarp" || shown.Fallback != why {
		t.Errorf("the status page has %+v", shown)
	}
	output.Contains(t, get(debug.Handler(client), "/"), "fell back", why)
	ended := spans.Ended()
	attrs := attribute.NewSet(ended[len(ended)-1].Attributes()...)
	output.Contains(t, ended[len(ended)-1].Name()+" "+attrs.Encoded(attribute.DefaultEncoder()), "rdma.connect ", "rdma.provider=iwarp", "rdma.fallback="+why)

	s.Mend(h.roce, near.roce)
	for range 2 {
		s.Advance(14 * time.Second)
		o := s.dial(client, at(1), conn.Config{})
		o.wantOpen(t, "iwarp", 0)
		output.Contains(t, o.Info().Fallback.Error(), "remembered", "no answer")
	}
	s.Advance(2 * time.Second)
	s.dial(client, at(1), conn.Config{}).wantOpen(t, "ibv", 0)
	srv.want(t, 4, 4)

	output.Contains(t, log.String(), "WARN", "provider=iwarp", why)
	if strings.Count(log.String(), "\n") != 1 {
		t.Errorf("the log is not one line:\n%s", &log)
	}
	got, want := fallbackCounts(t, meters), (map[string]int64{"error.type=no_answer,rdma.provider=iwarp": 1, "error.type=remembered,rdma.provider=iwarp": 2})
	if !maps.Equal(got, want) {
		t.Errorf("the metric has %v", got)
	}
}

func fallbackCounts(t *testing.T, from sdkmetric.Reader) map[string]int64 {
	var all metricdata.ResourceMetrics
	bed.Must(t, from.Collect(t.Context(), &all))
	counts := map[string]int64{}
	for _, m := range all.ScopeMetrics[0].Metrics {
		if m.Name == "rdma.connection.fallbacks" {
			for _, point := range m.Data.(metricdata.Sum[int64]).DataPoints {
				counts[point.Attributes.Encoded(attribute.DefaultEncoder())] = point.Value
			}
		}
	}
	return counts
}

func TestARememberedFallbackHidesNoServer(t *testing.T) {
	s := newDialSite(t)
	h, near := s.host(1), s.host(100)
	old, client := s.serve(s.start(h.embedded()), ":1", conn.Config{}, accept), s.start(near.both())
	s.Cut(h.roce, near.roce)
	s.dial(client, at(1), conn.Config{}).wantOpen(t, "iwarp", attemptDelay)
	s.Mend(h.roce, near.roce)
	bed.Must(t, old.Close())
	s.serve(s.start(h.rdma()), ":1", conn.Config{}, accept)
	s.dial(client, at(1), conn.Config{NoRetry: true}).wantOpen(t, "ibv", 0)
}

func TestLimitsPauseAndShutdownCoverBothKinds(t *testing.T) {
	s := newDialSite(t)
	near, r := s.host(100), s.start(s.host(1).both())
	srv := s.serve(r, ip(1).String()+":0", conn.Config{MaxConns: 2}, accept)
	addr := srv.Addr().String()
	clients := map[string]*reactor.Reactor{"ibv": s.start(near.rdma()), "iwarp": s.start(near.embedded())}
	wantRefusals := func(reason string) {
		t.Helper()
		for _, client := range []*reactor.Reactor{clients["ibv"], clients["iwarp"], s.start(near.both())} {
			output.Contains(t, fmt.Sprint(s.dial(client, addr, conn.Config{NoRetry: true}).err), reason)
		}
	}
	srv.Pause()
	wantRefusals("paused")
	srv.Resume()
	var open []*outcome
	for provider, client := range clients {
		o := s.dial(client, addr, conn.Config{})
		o.wantOpen(t, provider, 0)
		open = append(open, o)
	}
	wantRefusals("limit of connections")
	wantCounts(t, r, 2, 2, 6)
	if statusOf(t, r).Reactors[0].Listeners[0].Providers != "ibv, iwarp" {
		t.Errorf("got %+v", statusOf(t, r).Reactors[0])
	}
	bed.Must(t, srv.Shutdown(bed.Context(t)))
	wantRefusals("REJECTED")
	for _, o := range open {
		<-o.Done()
		if o.Err() != nil {
			t.Error(o.Err())
		}
	}
}

func TestAPortMustBeFreeOnBothProviders(t *testing.T) {
	s := newDialSite(t)
	h := s.host(1)
	taken := s.serve(s.start(h.rdma()), ":0", conn.Config{}, accept).Addr().Port()
	r := s.start(h.both())
	// Each simulated node hands out the same ports in turn.
	srv := s.serve(r, ":0", conn.Config{}, accept)
	s.dial(s.start(s.host(100).rdma()), fmt.Sprint(ip(1), ":", srv.Addr().Port()), conn.Config{}).wantOpen(t, "ibv", 0)
	srv.want(t, 1, 1)
	_, err := conn.Listen(r, fmt.Sprint(":", taken), conn.Config{})
	if !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("got %v", err)
	}
	s.Advance(slack)
	s.serve(s.start(h.embedded()), fmt.Sprint(":", taken), conn.Config{}, accept)
}

func TestAListenerWhoseTCPPortIsTakenComesUpOnRDMAAndSaysSo(t *testing.T) {
	s := newDialSite(t)
	h, near := s.host(1), s.host(100)
	other := s.serve(s.start(h.embedded()), ":1", conn.Config{}, accept)
	var log strings.Builder
	r := s.startWith(reactor.Config{Provider: h.both(), Logger: slog.New(slog.NewTextHandler(&log, nil))})
	srv := s.serve(r, ":1", conn.Config{}, accept)
	output.Contains(t, log.String(), "WARN", "only RDMA clients")
	s.dial(s.start(near.both()), at(1), conn.Config{}).wantOpen(t, "ibv", 0)
	shown := statusOf(t, r).Reactors[0].Listeners[0]
	if shown.Providers != "ibv" || srv.Addr().Port() != 1 {
		t.Errorf("it is on %v, and the status page has %+v", srv.Addr(), shown)
	}
	for name, provider := range map[string]verbs.Provider{"both ports": h.both(), "no device": reactor.Any{RDMA: s.AddNode(verbs.RoCE).Provider(), Fallback: h.embedded()}} {
		_, err := conn.Listen(s.start(provider), ":1", conn.Config{})
		if !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	bed.Must(t, other.Close())
	s.Advance(5 * time.Second)
	s.dial(s.start(near.embedded()), at(1), conn.Config{NoRetry: true}).wantOpen(t, "iwarp", 0)
	srv.want(t, 2, 2)
}

func TestARawDialTakesTCPOnlyWhereNoDeviceReachesThePeer(t *testing.T) {
	s, raw := newDialSite(t), conn.Config{Raw: &conn.RawConfig{}, NoRetry: true}
	h, near := s.host(1), s.host(100)
	onTCP, client := s.serve(s.start(h.embedded()), ":1", conn.Config{Raw: raw.Raw}, accept), s.start(near.both())
	o := s.dial(client, at(1), raw)
	if !errors.Is(o.err, syscall.ECONNREFUSED) {
		t.Errorf("with nothing on the RDMA port, got %v", o.err)
	}
	// Nor does a slow network, or what a managed dial has remembered of it, count.
	s.serve(s.start(h.rdma()), ":1", conn.Config{Raw: raw.Raw}, accept)
	s.Cut(h.roce, near.roce)
	o = s.begin(client, at(1), raw)
	s.Advance(time.Second)
	s.Mend(h.roce, near.roce)
	if s.await(o).err != nil || o.Info().Provider != "ibv" {
		t.Errorf("after a slow start, got %v on %s", o.err, o.Info().Provider)
	}
	onTCP.want(t, 0, 0)

	elsewhere := faulttest.Wrap(near.roce.Provider(), 1)
	elsewhere.SetScript(faulttest.Script{Call: func(_ *faulttest.Stack, name string, _ verbs.ID) error {
		return map[string]error{"ResolveAddr": syscall.ENODEV}[name]
	}})
	for _, provider := range []verbs.Provider{reactor.Any{RDMA: elsewhere, Fallback: near.embedded()}, s.withoutDevice(101).both()} {
		r, requests := s.start(provider), len(onTCP.requests)
		o = s.dial(r, at(1), conn.Config{Raw: &conn.RawConfig{Immediate: true}})
		if o.err == nil || len(onTCP.requests) != requests {
			t.Errorf("a protocol with immediate data got %v", o.err)
		}
		s.dial(r, at(1), conn.Config{Raw: raw.Raw, Reconnect: true}).wantOpen(t, "iwarp", 0)
	}
}

func TestAMachineWithoutDevicesIsNoCauseForAWarning(t *testing.T) {
	s := newDialSite(t)
	s.serve(s.start(s.host(1).both()), ":1", conn.Config{}, accept)
	var log strings.Builder
	client := s.startWith(reactor.Config{Provider: s.withoutDevice(100).both(), Logger: slog.New(slog.NewTextHandler(&log, nil))})
	s.dial(client, at(1), conn.Config{}).wantOpen(t, "iwarp", 0)
	if !strings.Contains(log.String(), "fell back") || strings.Contains(log.String(), "WARN") {
		t.Errorf("the log is:\n%s", &log)
	}
}

func TestAListenerSaysSoWhenTheKernelRefusesItRDMA(t *testing.T) {
	s := newDialSite(t)
	h := s.host(1)
	kernel := faulttest.Wrap(h.roce.Provider(), 1)
	var log strings.Builder
	r := s.startWith(reactor.Config{Provider: reactor.Any{RDMA: kernel, Fallback: h.embedded()}, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	s.serve(r, ":1", conn.Config{}, accept)
	kernel.SetScript(faulttest.Script{Call: func(*faulttest.Stack, string, verbs.ID) error { return syscall.EACCES }})
	kernel.Post(func(stack *faulttest.Stack) {
		stack.Inject(verbs.Event{Kind: verbs.EventUnreachable, ID: stack.IDs()[0], Cause: syscall.EACCES})
	})
	s.dial(s.start(s.host(100).embedded()), at(1), conn.Config{}).wantOpen(t, "iwarp", 0)
	output.Contains(t, log.String(), "ERROR", "no more RDMA clients")
	shown := statusOf(t, r).Reactors[0].Listeners[0]
	if shown.Providers != "iwarp" {
		t.Errorf("the status page has %+v", shown)
	}
}

func TestDevicesMayComeAndGo(t *testing.T) {
	for _, addr := range []string{":1", at(1)} {
		s := newDialSite(t)
		h, near := s.withoutDevice(1), s.withoutDevice(100)
		s.serve(s.start(h.both()), addr, conn.Config{}, accept)
		client := s.start(near.both())
		s.dial(client, at(1), conn.Config{}).wantOpen(t, "iwarp", 0)
		near.roce.AddDevice(ip(100))
		for range 2 {
			h.roce.AddDevice(ip(1))
			s.Advance(2*time.Second + slack)
			s.dial(client, at(1), conn.Config{NoRetry: true}).wantOpen(t, "ibv", 0)
			h.roce.RemoveDevice(ip(1))
			s.dial(client, at(1), conn.Config{NoRetry: true}).wantOpen(t, "iwarp", attemptDelay)
			s.Advance(time.Minute)
		}
	}
}

func TestAnyCannotBeWrapped(t *testing.T) {
	p, err := reactor.ProviderNamed(" Any ")
	bed.Must(t, err)
	_, err = reactor.New(reactor.Config{Provider: verbstest.NewFaulty(p, 1)})
	if !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
}
