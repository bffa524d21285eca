//go:build linux

package rpc_test

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestMetricsNameOnlyKnownMethods(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	b := newBedOn(t, reactor.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}, rpc.ServerConfig{
		Methods: map[string]rpc.Handler{"fail": rpc.OnLoop(func(r rpc.Request) { _ = r.Fail(&rpc.RemoteError{Code: 404}) })},
	}, rpc.ClientConfig{})
	for _, method := range []string{"echo", "echo", "fail", "made up", "and another"} {
		_, _ = b.client.Call(testbed.Context(t), method, nil)
	}
	want := map[string]uint64{}
	for name, at := range map[string]string{
		"server": "", "client": fmt.Sprintf(",server.address=%v,server.port=%d", b.server.Addr().Addr(), b.server.Addr().Port()),
	} {
		name, at = "rpc."+name+".call.duration ", ",rpc.system.name=rdmareactor"+at
		want[name+"rpc.method=echo,rpc.response.status_code=OK"+at] = 2
		want[name+"error.type=FAILED,rpc.method=fail,rpc.response.status_code=FAILED"+at] = 1
		want[name+"error.type=UNKNOWN_METHOD,rpc.method=_OTHER,rpc.response.status_code=UNKNOWN_METHOD"+at] = 2
	}
	testbed.Until(t, fmt.Sprint("the counts are ", want), func() bool {
		var all metricdata.ResourceMetrics
		testbed.Must(t, reader.Collect(t.Context(), &all))
		got := map[string]uint64{}
		for _, m := range all.ScopeMetrics[0].Metrics {
			h, ok := m.Data.(metricdata.Histogram[float64])
			if ok && strings.HasPrefix(m.Name, "rpc.") {
				for _, p := range h.DataPoints {
					got[m.Name+" "+p.Attributes.Encoded(attribute.DefaultEncoder())] = p.Count
				}
			}
		}
		return maps.Equal(got, want)
	})
}
