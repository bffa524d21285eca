package tracing

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Counters are plain totals, which are all that the message path touches.
type Counters struct {
	MessagesSent, MessagesReceived int64
	BytesSent, BytesReceived       int64
	// These count our one-sided operations, and the bytes that they have moved.
	Reads, Writes, Atomics  int64
	BytesRead, BytesWritten int64
	// InvalidClients did not speak the protocol of the listener that they reached.
	InvalidClients int64
	CreditStalls   int64
	DatagramDrops  int64
	PoolShortages  int64
	// PoolUsed and PoolFree are bytes now, not totals.
	PoolUsed, PoolFree int64
}

// Metrics records one loop's measurements, on that loop. The sums of several
// loops add up. Every attribute value comes from a small fixed set.
type Metrics struct {
	// Counters reach the instruments at each Publish.
	Counters
	published Counters

	levels *levels
	ports  *ports

	retries, closes, failures, fallbacks                 metric.Int64Counter
	messages, bytes, stalls, shortages, droppedDatagrams metric.Int64Counter
	operations, operationBytes, invalidClients           metric.Int64Counter
	connectTime, breaks, lag                             metric.Float64Histogram
}

// NewMetrics creates the instruments. Close must follow.
func NewMetrics(provider metric.MeterProvider) (*Metrics, error) {
	meter := provider.Meter(Scope)
	var errs []error
	counter := func(name, unit, about string) metric.Int64Counter {
		c, err := meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(about))
		errs = append(errs, err)
		return c
	}
	seconds := func(name, about string) metric.Float64Histogram {
		h, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(about),
			metric.WithExplicitBucketBoundaries(50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30))
		errs = append(errs, err)
		return h
	}
	m := &Metrics{
		connectTime:      seconds("rdma.connection.connect.duration", "Time from a dial or request to Established, retries included."),
		breaks:           seconds("rdma.connection.break.duration", "Breaks that connections have resumed from, by cause."),
		retries:          counter("rdma.connection.retries", "{retry}", "Dial attempts scheduled after a failure, by cause."),
		fallbacks:        counter("rdma.connection.fallbacks", "{connection}", "Dials that the preferred provider did not win, by cause."),
		closes:           counter("rdma.connection.closes", "{close}", "Established connections that ended, by cause."),
		messages:         counter("rdma.messages", "{message}", "Messages and datagrams."),
		bytes:            counter("rdma.io", "By", "Payload of messages and datagrams."),
		operations:       counter("rdma.operations", "{operation}", "One-sided operations given to the device."),
		operationBytes:   counter("rdma.operation.io", "By", "Bytes that Reads and Writes have moved."),
		invalidClients:   counter("rdma.listener.invalid_clients", "{client}", "Clients that did not speak a listener's protocol."),
		stalls:           counter("rdma.credit.stalls", "{stall}", "Times that a sender ran out of credits."),
		droppedDatagrams: counter("rdma.datagram.drops", "{datagram}", "Datagrams known to be dropped."),
		shortages:        counter("rdma.pool.shortages", "{shortage}", "Times that a buffer was wanted and refused."),
		failures:         counter("rdma.completion.failures", "{completion}", "Failed work requests by status."),
		lag:              seconds("rdma.loop.lag", "How late the loop served its timers."),
	}
	err := errors.Join(errs...)
	if err != nil {
		return nil, err
	}
	m.ports, err = sharePorts(provider)
	if err != nil {
		return nil, err
	}
	m.levels, err = newLevels(meter)
	if err != nil {
		m.ports.release()
		return nil, err
	}
	return m, nil
}

// Uses has a kernel device's counters reported from now on.
func (m *Metrics) Uses(device string) { m.ports.devices.Store(device, nil) }

// Close ends the reporting of levels, so that the provider lets go of m.
func (m *Metrics) Close() {
	_ = m.levels.registration.Unregister()
	m.ports.release()
}

func labelled(key, value string) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(attribute.String(key, value)))
}

var (
	transmit = labelled("network.io.direction", "transmit")
	receive  = labelled("network.io.direction", "receive")
	reads    = labelled("rdma.operation.name", "read")
	writes   = labelled("rdma.operation.name", "write")
	atomics  = labelled("rdma.operation.name", "atomic")
	used     = labelled("rdma.pool.state", "used")
	free     = labelled("rdma.pool.state", "free")
)

// Publish hands the counters' changes to the instruments.
func (m *Metrics) Publish() {
	ctx, now, was := context.Background(), m.Counters, m.published
	if now == was {
		return
	}
	m.published = now
	m.messages.Add(ctx, now.MessagesSent-was.MessagesSent, transmit)
	m.messages.Add(ctx, now.MessagesReceived-was.MessagesReceived, receive)
	m.bytes.Add(ctx, now.BytesSent-was.BytesSent, transmit)
	m.bytes.Add(ctx, now.BytesReceived-was.BytesReceived, receive)
	m.operations.Add(ctx, now.Reads-was.Reads, reads)
	m.operations.Add(ctx, now.Writes-was.Writes, writes)
	m.operations.Add(ctx, now.Atomics-was.Atomics, atomics)
	m.operationBytes.Add(ctx, now.BytesRead-was.BytesRead, reads)
	m.operationBytes.Add(ctx, now.BytesWritten-was.BytesWritten, writes)
	m.invalidClients.Add(ctx, now.InvalidClients-was.InvalidClients)
	m.stalls.Add(ctx, now.CreditStalls-was.CreditStalls)
	m.droppedDatagrams.Add(ctx, now.DatagramDrops-was.DatagramDrops)
	m.shortages.Add(ctx, now.PoolShortages-was.PoolShortages)
	m.levels.poolUsed.Store(now.PoolUsed)
	m.levels.poolFree.Store(now.PoolFree)
}

// Moved counts a connection out of one state and into the next.
func (m *Metrics) Moved(t fsm.Transition) { m.levels.move(t.From, t.To) }

// PathChanged counts a connection into shared memory, or out of it.
func (m *Metrics) PathChanged(sharedMemory bool) {
	if sharedMemory {
		m.levels.sharedMemory.Add(1)
	} else {
		m.levels.sharedMemory.Add(-1)
	}
}

// Connected records how long a connection took to open.
func (m *Metrics) Connected(took time.Duration) {
	m.connectTime.Record(context.Background(), took.Seconds())
}

// Resumed records a break, which began with a failure of the given class.
func (m *Metrics) Resumed(lasted time.Duration, class string) {
	m.breaks.Record(context.Background(), lasted.Seconds(), labelled("error.type", class))
}

// Retried counts a redial after a failure of the given class.
func (m *Metrics) Retried(class string) {
	m.retries.Add(context.Background(), 1, labelled("error.type", class))
}

// FellBack counts a dial that the given provider won, after a failure of the given
// class on the preferred one.
func (m *Metrics) FellBack(provider, class string) {
	m.fallbacks.Add(context.Background(), 1, metric.WithAttributes(attribute.String("rdma.provider", provider), attribute.String("error.type", class)))
}

// Closed counts the end of a connection; the class of a clean close is empty.
func (m *Metrics) Closed(class string) {
	if class == "" {
		m.closes.Add(context.Background(), 1)
		return
	}
	m.closes.Add(context.Background(), 1, labelled("error.type", class))
}

// Failed counts a work request that failed.
func (m *Metrics) Failed(status verbs.Status) {
	m.failures.Add(context.Background(), 1, labelled("rdma.completion.status", status.String()))
}

// Lagged records how late the loop served a timer.
func (m *Metrics) Lagged(by time.Duration) { m.lag.Record(context.Background(), by.Seconds()) }
