package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"

	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// The exporters read their endpoint, headers, TLS and timeout from OTEL_*.

func spanExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	protocol, err := otlpProtocol("TRACES")
	switch protocol {
	case "grpc":
		return otlptracegrpc.New(ctx)
	case "http/protobuf":
		return otlptracehttp.New(ctx)
	default:
		return nil, err
	}
}

func metricExporter(ctx context.Context) (sdkmetric.Exporter, error) {
	protocol, err := otlpProtocol("METRICS")
	switch protocol {
	case "grpc":
		return otlpmetricgrpc.New(ctx)
	case "http/protobuf":
		return otlpmetrichttp.New(ctx)
	default:
		return nil, err
	}
}

// otlpProtocol says how a signal is exported. It is empty unless the environment
// names an endpoint or the exporter, so that a plain run connects to nothing.
func otlpProtocol(signal string) (string, error) {
	get := func(name string) string { return strings.ToLower(strings.TrimSpace(os.Getenv("OTEL_" + name))) }
	setting := func(name string) string {
		return cmp.Or(get("EXPORTER_OTLP_"+signal+"_"+name), get("EXPORTER_OTLP_"+name))
	}
	exporter, protocol := get(signal+"_EXPORTER"), cmp.Or(setting("PROTOCOL"), "http/protobuf")
	switch {
	case get("SDK_DISABLED") == "true", exporter == "none", exporter == "" && setting("ENDPOINT") == "":
		return "", nil
	case exporter != "" && exporter != "otlp":
		return "", fmt.Errorf("OTEL_%s_EXPORTER is %q; use otlp or none", signal, exporter)
	case protocol != "grpc" && protocol != "http/protobuf":
		return "", fmt.Errorf("the OTLP protocol is %q; set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc", protocol)
	}
	return protocol, nil
}
