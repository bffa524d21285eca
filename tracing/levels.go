package tracing

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/metric"

	"github.com/rdmareactor/rdmareactor/fsm"
)

// levels are the metrics that go down as well as up. They are observed whole at each
// collection, because a global provider that is set late has missed the earlier changes.
type levels struct {
	sharedMemory, poolUsed, poolFree atomic.Int64
	registration                     metric.Registration

	mu          sync.Mutex
	connections map[fsm.State]int64
}

func newLevels(meter metric.Meter) (*levels, error) {
	var errs []error
	level := func(name, unit, about string) metric.Int64ObservableUpDownCounter {
		c, err := meter.Int64ObservableUpDownCounter(name, metric.WithUnit(unit), metric.WithDescription(about))
		errs = append(errs, err)
		return c
	}
	connections := level("rdma.connection.count", "{connection}", "Connections by state.")
	sharedMemory := level("rdma.connection.shared_memory", "{connection}", "Connections whose messages take shared memory.")
	poolUsage := level("rdma.pool.usage", "By", "Registered pool memory.")
	err := errors.Join(errs...)
	if err != nil {
		return nil, err
	}
	l := &levels{connections: map[fsm.State]int64{}}
	l.registration, err = meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		o.ObserveInt64(sharedMemory, l.sharedMemory.Load())
		o.ObserveInt64(poolUsage, l.poolUsed.Load(), used)
		o.ObserveInt64(poolUsage, l.poolFree.Load(), free)
		l.mu.Lock()
		defer l.mu.Unlock()
		for state, count := range l.connections {
			o.ObserveInt64(connections, count, labelled("rdma.connection.state", string(state)))
		}
		return nil
	}, connections, sharedMemory, poolUsage)
	return l, err
}

func (l *levels) move(from, to fsm.State) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if from != fsm.Idle {
		l.connections[from]--
	}
	if to != fsm.Closed {
		l.connections[to]++
	}
}
