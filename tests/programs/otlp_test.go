//go:build linux

package programs

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	collectmetrics "go.opentelemetry.io/proto/otlp/collector/metrics/v1"
	collecttraces "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

// exported is a span with the process that it came from.
type exported struct {
	*tracepb.Span
	service string
	pid     int
}

// receiver is an OTLP collector.
type receiver struct {
	collecttraces.UnimplementedTraceServiceServer
	mu      sync.Mutex
	spans   []exported
	metrics []string
}

func (r *receiver) Export(_ context.Context, request *collecttraces.ExportTraceServiceRequest) (*collecttraces.ExportTraceServiceResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, batch := range request.GetResourceSpans() {
		var from exported
		for _, kv := range batch.GetResource().GetAttributes() {
			switch kv.GetKey() {
			case "service.name":
				from.service = kv.GetValue().GetStringValue()
			case "process.pid":
				from.pid = int(kv.GetValue().GetIntValue())
			}
		}
		for _, scope := range batch.GetScopeSpans() {
			for _, from.Span = range scope.GetSpans() {
				r.spans = append(r.spans, from)
			}
		}
	}
	return new(collecttraces.ExportTraceServiceResponse), nil
}

type metricReceiver struct {
	collectmetrics.UnimplementedMetricsServiceServer
	into *receiver
}

func (m metricReceiver) Export(_ context.Context, request *collectmetrics.ExportMetricsServiceRequest) (*collectmetrics.ExportMetricsServiceResponse, error) {
	m.into.mu.Lock()
	defer m.into.mu.Unlock()
	for _, batch := range request.GetResourceMetrics() {
		for _, scope := range batch.GetScopeMetrics() {
			for _, metric := range scope.GetMetrics() {
				m.into.metrics = append(m.into.metrics, metric.GetName())
			}
		}
	}
	return new(collectmetrics.ExportMetricsServiceResponse), nil
}

func (r *receiver) serveGRPC(t *testing.T) (url string) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	bed.Must(t, err)
	server := grpc.NewServer()
	collecttraces.RegisterTraceServiceServer(server, r)
	collectmetrics.RegisterMetricsServiceServer(server, metricReceiver{into: r})
	go func() { _ = server.Serve(ln) }()
	t.Cleanup(server.Stop)
	return "http://" + ln.Addr().String()
}

func (r *receiver) serveHTTP(t *testing.T) (url string) {
	decode := func(request *http.Request, into proto.Message) {
		body, err := io.ReadAll(request.Body)
		if err != nil || proto.Unmarshal(body, into) != nil {
			t.Errorf("%s got no OTLP request: %v", request.URL, err)
		}
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/traces", func(_ http.ResponseWriter, request *http.Request) {
		traces := new(collecttraces.ExportTraceServiceRequest)
		decode(request, traces)
		_, _ = r.Export(request.Context(), traces)
	})
	mux.HandleFunc("POST /v1/metrics", func(_ http.ResponseWriter, request *http.Request) {
		metrics := new(collectmetrics.ExportMetricsServiceRequest)
		decode(request, metrics)
		_, _ = metricReceiver{into: r}.Export(request.Context(), metrics)
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL
}

func TestOTLPGetsOneTraceFromTwoProcesses(t *testing.T) {
	t.Parallel()
	for protocol, serve := range map[string]func(*receiver, *testing.T) string{"http/protobuf": (*receiver).serveHTTP, "grpc": (*receiver).serveGRPC} {
		t.Run(protocol, func(t *testing.T) {
			r := new(receiver)
			env := []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + serve(r, t), "OTEL_EXPORTER_OTLP_PROTOCOL=" + protocol}
			server := echo(t, "server", "-addr", testenv.HostPort(0)).Setenv(env...).Setenv("OTEL_SERVICE_NAME=far").Start()
			client := echo(t, "client", "-addr", server.Listening(), "-n", "10").Setenv(env...).Start()
			client.Succeeds()
			stop(server)

			r.mu.Lock()
			defer r.mu.Unlock()
			find := func(name, service string, pid int) exported {
				i := slices.IndexFunc(r.spans, func(s exported) bool { return s.GetName() == name && s.service == service && s.pid == pid })
				if i < 0 {
					t.Fatalf("no span %s from %s among %d", name, service, len(r.spans))
				}
				return r.spans[i]
			}
			connect, accept := find("rdma.connect", "echo", client.Cmd.Process.Pid), find("rdma.accept", "far", server.Cmd.Process.Pid)
			find("rdma.close", "echo", connect.pid)
			find("rdma.close", "far", accept.pid)
			if !bytes.Equal(accept.GetParentSpanId(), connect.GetSpanId()) {
				t.Error("the server's accept span is not a child of the client's connect span")
			}
			for _, s := range r.spans {
				if !bytes.Equal(s.GetTraceId(), connect.GetTraceId()) {
					t.Errorf("%s of %s is in another trace", s.GetName(), s.service)
				}
			}
			if !slices.Contains(r.metrics, "rdma.messages") {
				t.Errorf("the metrics are %q", r.metrics)
			}
		})
	}
}
