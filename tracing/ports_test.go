package tracing

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/rdmareactor/rdmareactor/internal/sysfs"
)

func observed(t *testing.T, reader sdkmetric.Reader) map[string]int64 {
	var data metricdata.ResourceMetrics
	err := reader.Collect(t.Context(), &data)
	if err != nil {
		t.Fatal(err)
	}
	values := map[string]int64{}
	for _, scope := range data.ScopeMetrics {
		for _, m := range scope.Metrics {
			sum, _ := m.Data.(metricdata.Sum[int64])
			gauge, _ := m.Data.(metricdata.Gauge[int64])
			for _, p := range append(sum.DataPoints, gauge.DataPoints...) {
				if p.Attributes.HasValue("rdma.device") {
					values[m.Name+" "+p.Attributes.Encoded(attribute.DefaultEncoder())] = p.Value
				}
			}
		}
	}
	return values
}

func TestLoopsReportTheirDevicesCountersOnce(t *testing.T) {
	root := t.TempDir()
	deviceClass = sysfs.Class(root)
	defer func() { deviceClass = sysfs.System }()
	for name, text := range map[string]string{
		"used/device/numa_node": "1", "used/ports/2/counters/port_xmit_data": "900", "used/ports/2/counters/symbol_error": "N/A (no PMA)",
		"used/ports/2/hw_counters/out_of_sequence": "7", "used/ports/2/hw_counters/lifespan": "10",
		"soft/device/numa_node": "-1", "idle/ports/1/counters/port_xmit_data": "5",
	} {
		path := filepath.Join(root, name)
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text+"\n"), 0o600))
		if err != nil {
			t.Fatal(err)
		}
	}
	reader := sdkmetric.NewManualReader()
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	var loops []*Metrics
	for range 2 {
		m, err := NewMetrics(provider)
		if err != nil {
			t.Fatal(err)
		}
		m.Uses("used")
		m.Uses("soft")
		loops = append(loops, m)
	}
	want := map[string]int64{
		"rdma.device.numa_node rdma.device=used":                                           1,
		"rdma.port.counter rdma.counter.name=port_xmit_data,rdma.device=used,rdma.port=2":  900,
		"rdma.port.counter rdma.counter.name=out_of_sequence,rdma.device=used,rdma.port=2": 7,
	}
	for _, m := range loops {
		got := observed(t, reader)
		if !maps.Equal(got, want) {
			t.Errorf("got %v", got)
		}
		m.Close()
	}
	got := observed(t, reader)
	if len(got) > 0 {
		t.Errorf("after the last loop: %v", got)
	}
}
