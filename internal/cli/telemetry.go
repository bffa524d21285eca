package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/stdout/stdouttrace"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

// flushLimit bounds how long a collector that does not answer delays the exit.
const flushLimit = 5 * time.Second

// startTelemetry installs the SDK for each signal that has somewhere to go. The
// SDK itself reads the OTEL_* variables for sampling, batching and limits.
func (o *Options) startTelemetry(ctx context.Context) (flush func() error, err error) {
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { cmdline.Warnf("telemetry: %v", err) }))
	otel.SetTextMapPropagator(propagation.TraceContext{})
	service, err := resource.New(ctx, resource.WithAttributes(attribute.String("service.name", cmdline.Program())),
		resource.WithTelemetrySDK(), resource.WithProcessPID(), resource.WithFromEnv())
	if err != nil {
		otel.Handle(err)
	}
	spans, spansErr := spanExporter(ctx)
	metrics, metricsErr := metricExporter(ctx)
	err = cmp.Or(spansErr, metricsErr)
	if err != nil {
		return nil, err
	}

	tracing, closeFile := o.Tracing, func() error { return nil }
	if o.TraceFile != "" {
		file, err := os.Create(o.TraceFile)
		if err != nil {
			return nil, fmt.Errorf("-trace: %w", err)
		}
		out := &traceFile{file: file}
		exporter, err := stdouttrace.New(stdouttrace.WithWriter(out))
		if err != nil {
			return nil, errors.Join(err, file.Close())
		}
		// The file is to be complete, so a full queue waits rather than drops.
		tracing = append(tracing, sdktrace.WithBatcher(exporter, sdktrace.WithBlocking(),
			sdktrace.WithMaxQueueSize(1<<16), sdktrace.WithBatchTimeout(100*time.Millisecond)))
		closeFile = out.close
	}
	if spans != nil {
		tracing = append(tracing, sdktrace.WithBatcher(spans))
	}

	var shutdowns []func(context.Context) error
	if len(tracing) > 0 {
		provider := sdktrace.NewTracerProvider(append(tracing, sdktrace.WithResource(service))...)
		otel.SetTracerProvider(provider)
		shutdowns = append(shutdowns, provider.Shutdown)
	}
	if metrics != nil {
		provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewPeriodicReader(metrics)), sdkmetric.WithResource(service))
		otel.SetMeterProvider(provider)
		shutdowns = append(shutdowns, provider.Shutdown)
	}
	return func() error {
		limit, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushLimit)
		defer cancel()
		var all sync.WaitGroup
		for _, shutdown := range shutdowns {
			all.Go(func() {
				// A missing collector is worth a warning, but the program did its job.
				err := shutdown(limit)
				if err != nil {
					otel.Handle(err)
				}
			})
		}
		all.Wait()
		return closeFile()
	}, nil
}

// traceFile keeps the first failure to write, which the SDK would only log.
type traceFile struct {
	mu   sync.Mutex
	file *os.File
	err  error
}

func (f *traceFile) Write(p []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.err == nil {
		_, f.err = f.file.Write(p)
	}
	return len(p), nil
}

func (f *traceFile) close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := cmp.Or(f.err, f.file.Close())
	if err != nil {
		return fmt.Errorf("-trace: %w", err)
	}
	return nil
}
