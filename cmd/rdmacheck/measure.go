package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/hostcheck"
)

const (
	fullMeasureTime, quickMeasureTime = time.Second, 200 * time.Millisecond

	pingSize   = 64
	rateWindow = 128
	// maxSamples bounds the memory for round-trip times, and ends their measurement.
	maxSamples = 1 << 20
	// maxInFlight is the most bytes that a measurement of bandwidth has under way.
	maxInFlight = 8 * scratchSize
)

func (s settings) measureTime() time.Duration {
	if s.quick {
		return quickMeasureTime
	}
	return fullMeasureTime
}

// pinger is a run of small messages, of which window are always in flight. RDMA and
// TCP drive the same one, so that both do the same work for each message.
type pinger struct {
	window         uint64
	duration       time.Duration
	start          time.Time
	elapsed        time.Duration
	sent, received uint64
	// samples has the round-trip times, if window is 1.
	samples  []time.Duration
	out, due [pingSize]byte
}

// fill sends until the window is full, unless the time is up.
func (p *pinger) fill(send func([]byte) error) error {
	if p.sent == 0 {
		p.start = time.Now()
	}
	for p.sent-p.received < p.window && p.elapsed < p.duration && len(p.samples) < maxSamples {
		binary.BigEndian.PutUint64(p.out[:], p.sent)
		err := send(p.out[:])
		if err != nil {
			return err
		}
		p.sent++
	}
	return nil
}

// receive checks an echo, and sends the next message.
func (p *pinger) receive(echo []byte, send func([]byte) error) (done bool, err error) {
	binary.BigEndian.PutUint64(p.due[:], p.received)
	if !bytes.Equal(echo, p.due[:]) {
		return true, wrap(fmt.Sprint("echo ", p.received+1), compare(echo, p.due[:]))
	}
	// At a high rate, reading the clock for every message would show in the result.
	p.received++
	if p.received%p.window == 0 || p.received == p.sent {
		now := time.Since(p.start)
		if p.window == 1 {
			p.samples = append(p.samples, now-p.elapsed)
		}
		p.elapsed = now
	}
	err = p.fill(send)
	return err != nil || p.received == p.sent, err
}

// micros returns the round-trip time that a fraction q of the samples do not exceed.
func (p *pinger) micros(q float64) float64 {
	if len(p.samples) == 0 {
		return 0
	}
	slices.Sort(p.samples)
	return float64(p.samples[int(q*float64(len(p.samples)-1))]) / float64(time.Microsecond)
}

func (p *pinger) thousandsPerSecond() float64 { return perSecond(float64(p.received)/1e3, p.elapsed) }

func perSecond(amount float64, elapsed time.Duration) float64 {
	if elapsed <= 0 {
		return 0
	}
	return amount / elapsed.Seconds()
}

// pingRDMA runs p in callbacks, as a program that cares for speed would.
func (c *client) pingRDMA(ctx context.Context, p *pinger) error {
	var (
		running atomic.Bool
		failure error
		done    = make(chan struct{})
	)
	l, err := c.dial(ctx, servicePing, func(to *conn.Conn, m conn.Message) {
		if !running.Load() {
			return
		}
		finished, err := p.receive(m.Bytes(), to.Send)
		if finished {
			running.Store(false)
			failure = err
			close(done)
		}
	})
	if err != nil {
		return err
	}
	defer l.drop()
	// A Send fails only if the connection is ending, which is seen below.
	err = c.r.Post(func() { running.Store(p.fill(l.Send) == nil) })
	if err != nil {
		return err
	}
	select {
	case <-done:
	case <-l.Done():
		return l.ended()
	case <-time.After(p.duration + c.timeout):
		return fmt.Errorf("%w within %v", errNoAnswer, c.timeout)
	case <-ctx.Done():
		return ctx.Err()
	}
	if failure != nil {
		return failure
	}
	return l.close(ctx)
}

// ping measures RDMA and then TCP. Without TCP, its pinger has no results.
func (c *client) ping(ctx context.Context, window uint64) (rdma, tcp *pinger, err error) {
	rdma, tcp = &pinger{window: window, duration: c.measureTime()}, &pinger{window: window, duration: c.measureTime()}
	err = c.pingRDMA(ctx, rdma)
	if err == nil && c.tcpWorks {
		err = wrap("over TCP", c.pingTCP(ctx, tcp))
	}
	return rdma, tcp, err
}

func (c *client) measured(m ...measurement) {
	c.report.measurements = append(c.report.measurements, m...)
}

func (c *client) measureRoundTrip(ctx context.Context) (string, error) {
	rdma, tcp, err := c.ping(ctx, 1)
	if err != nil {
		return "", err
	}
	c.measured(measurement{"round trip, median", "us", rdma.micros(0.5), tcp.micros(0.5)},
		measurement{"round trip, 99th percentile", "us", rdma.micros(0.99), tcp.micros(0.99)})
	detail := fmt.Sprintf("%d echoes of %d B, one at a time", rdma.received, pingSize)
	if c.reactor.Spin > 0 {
		detail += fmt.Sprintf(", with RDMA spinning for %v here", c.reactor.Spin)
	}
	return detail, nil
}

func (c *client) measureRate(ctx context.Context) (string, error) {
	rdma, tcp, err := c.ping(ctx, rateWindow)
	if err != nil {
		return "", err
	}
	c.measured(measurement{"rate of echoes", "k/s", rdma.thousandsPerSecond(), tcp.thousandsPerSecond()})
	return fmt.Sprintf("%d echoes of %d B, %d at a time; TCP batches them too", rdma.received, pingSize, rateWindow), nil
}

func (c *client) measureBandwidth(ctx context.Context) (string, error) {
	m, err := c.register(ctx)
	if err != nil {
		return "", err
	}
	var tcp float64
	if c.tcpWorks {
		tcp, err = c.streamTCP(ctx, m.local.Bytes())
		if err != nil {
			return "", wrap("over TCP", err)
		}
	}
	whole := []conn.Slice{m.local.All()}
	// A message follows the Writes before it, so its answer shows that they have landed.
	landed := func(uint64) error {
		_, err := c.control.call(ctx, request{Op: opEndpoint})
		return err
	}
	for _, op := range []struct {
		name string
		kind conn.OpKind
	}{{"Write", conn.OpWrite}, {"Read", conn.OpRead}} {
		rate, err := c.stream(ctx, c.control, conn.Op{Kind: op.kind, Local: whole, Remote: m.scratch}, landed)
		if err != nil {
			return "", wrap(op.name, err)
		}
		c.measured(measurement{"bandwidth of " + op.name, "Gbit/s", rate, tcp})
	}

	l, err := c.dial(ctx, serviceDiscard, nil)
	if err != nil {
		return "", err
	}
	defer l.drop()
	rate, err := c.stream(ctx, l, conn.Op{Kind: conn.OpSend, Local: whole}, func(sent uint64) error {
		err := l.Send(nil)
		if err != nil {
			return err
		}
		return l.receive(ctx, maxInFlight, func(count []byte) error { return checkCount(count, sent) })
	})
	if err != nil {
		return "", wrap("messages", err)
	}
	c.measured(measurement{"bandwidth of messages", "Gbit/s", rate, tcp})
	return fmt.Sprintf("one way on one connection, %s at a time", hostcheck.Size(scratchSize)), l.close(ctx)
}

func checkCount(count []byte, sent uint64) error {
	if !bytes.Equal(count, binary.BigEndian.AppendUint64(nil, sent)) {
		return fmt.Errorf("%w: the server did not count the %d that were sent", errCorrupt, sent)
	}
	return nil
}

func gigabits(bytes uint64, since time.Time) float64 {
	return perSecond(float64(bytes)*8/1e9, time.Since(since))
}

// stream repeats op, and stops the clock when landed has confirmed that the bytes
// have arrived. It returns gigabits a second.
func (c *client) stream(ctx context.Context, l *clientConn, op conn.Op, landed func(sent uint64) error) (float64, error) {
	const maxDepth = maxInFlight / scratchSize
	results := make(chan error, maxDepth)
	op.Done = func(err error) { results <- err }
	limit := time.NewTimer(0)
	defer limit.Stop()
	start := time.Now()
	// The depth grows with each completion, so that a slow link is not given more
	// than it can soon finish.
	for posted, finished := 0, 0; ; finished++ {
		for ; posted-finished < min(finished+1, maxDepth) && (posted == 0 || time.Since(start) < c.measureTime()); posted++ {
			err := l.Post(op)
			if err != nil {
				return 0, err
			}
		}
		if posted == finished {
			sent := uint64(posted) * scratchSize
			err := landed(sent)
			return gigabits(sent, start), err
		}
		limit.Reset(c.limit(maxInFlight))
		select {
		case err := <-results:
			if err != nil {
				return 0, err
			}
		case <-limit.C:
			return 0, fmt.Errorf("%w within %v", errNoAnswer, c.limit(maxInFlight))
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}
