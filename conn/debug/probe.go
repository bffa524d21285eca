package debug

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/internal/sysfs"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// batchSize is how many connections a loop describes before it serves them again.
	batchSize = 256
	// maxTransfers is how many of a reactor's transfers are listed.
	maxTransfers = 50
)

// probe asks one reactor about itself.
type probe struct {
	reactor *reactor.Reactor
	devices sysfs.Class
	// timeout is how long the loop may take over one question.
	timeout time.Duration
	// asking holds a token while a question is in the loop's queue, so that they
	// cannot pile up on one that is stuck.
	asking chan struct{}
	// counted is the number of connections at the last listing.
	counted atomic.Int64
}

func (p *probe) engine() *engine.Engine { return (*engine.Engine)(p.reactor) }

// ask runs a question that waits for the loop.
func ask[T any](ctx context.Context, p *probe, question func(context.Context) (T, error)) (answer T, err error) {
	if p.engine().Closed() {
		return answer, reactor.ErrClosed
	}
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	select {
	case p.asking <- struct{}{}:
	case <-ctx.Done():
		return answer, ctx.Err()
	}
	release := func() { <-p.asking }
	answer, err = question(ctx)
	if err == nil || !p.engine().Loop().Post(release) {
		release()
	}
	return answer, err
}

func onLoop[T any](ctx context.Context, p *probe, look func() T) (T, error) {
	return ask(ctx, p, func(ctx context.Context) (T, error) {
		return loop.Call(ctx, p.engine().Loop(), func() (T, error) { return look(), nil })
	})
}

// describe calls look on the loop for each connection, a batch to a turn.
func describe[T any](ctx context.Context, p *probe, conns []status.Connector, look func(status.Connector) T) ([]T, error) {
	all := make([]T, 0, len(conns))
	for batch := range slices.Chunk(conns, batchSize) {
		// After an error the loop may still be appending, so all is dropped.
		_, err := onLoop(ctx, p, func() struct{} {
			for _, c := range batch {
				all = append(all, look(c))
			}
			return struct{}{}
		})
		if err != nil {
			return nil, err
		}
	}
	return all, nil
}

// members is what one pass over a reactor's members finds.
type members struct {
	conns     []status.Connector
	listeners []listener
	dials     []status.FailedDial
}

// listMembers allocates the list here, so that the loop rarely has to grow it.
func (p *probe) listMembers(ctx context.Context) (*members, error) {
	e, done := p.engine(), make(chan struct{})
	found := &members{conns: make([]status.Connector, 0, p.counted.Load()+batchSize)}
	if !e.Loop().Post(func() {
		found.dials = status.Dials(e).Recent()
		e.Walk(found.add, func() { close(done) })
	}) {
		return nil, reactor.ErrClosed
	}
	err := e.Loop().Await(ctx, done)
	if err != nil {
		return nil, err
	}
	p.counted.Store(int64(len(found.conns)))
	return found, nil
}

func (found *members) add(m engine.Member) {
	switch m := m.(type) {
	case status.Connector:
		found.conns = append(found.conns, m)
	case status.Acceptor:
		found.listeners = append(found.listeners, listener(m.Listener()))
	}
}

// survey fills in a reactor's report, and returns its connections with their briefs.
func (p *probe) survey(ctx context.Context, r *reactorReport) ([]status.Connector, []status.Brief, error) {
	found, err := ask(ctx, p, p.listMembers)
	if err != nil {
		return nil, nil, err
	}
	r.Listeners = found.listeners
	for _, d := range found.dials {
		r.FailedDials = append(r.FailedDials, failedDial{d.At, d.Target, d.State, d.Attempt, textOf(d.Err)})
	}

	usage, err := ask(ctx, p, p.reactor.Usage)
	if err != nil {
		return nil, nil, err
	}
	for _, u := range usage {
		r.Pools = append(r.Pools, pool{
			Device: u.Device, BufferSize: u.Pool.BufferSize, Buffers: u.Pool.Buffers, MaxBuffers: u.Pool.MaxBuffers,
			InUse: u.Pool.InUse, Shortages: u.Pool.Shortages,
			Posted: u.Posted, Promised: u.Promised, QPs: u.QPs, CQs: u.CQs, Regions: u.Regions,
		})
	}

	devices, err := ask(ctx, p, p.reactor.Devices)
	if errors.Is(err, context.DeadlineExceeded) {
		r.Error = "The devices were not listed within " + p.timeout.String() + ". Their driver may be stuck."
	} else if err != nil {
		// The connections are still shown when the devices cannot be.
		r.Error = "The devices cannot be listed: " + err.Error()
	}
	for _, d := range devices {
		r.Devices = append(r.Devices, deviceOf(d, p.devices.Device(d.Name)))
	}

	err = p.listTransfers(ctx, r)
	if err != nil {
		return nil, nil, err
	}

	briefs, err := describe(ctx, p, found.conns, status.Connector.Brief)
	return found.conns, briefs, err
}

// listTransfers asks on the loop, so that a client whose lock is stuck shows as a stuck
// reactor and does not hang the request.
func (p *probe) listTransfers(ctx context.Context, r *reactorReport) error {
	var oldest []status.Transfer
	for client := range status.Clients(p.engine()).All {
		found, err := onLoop(ctx, p, client.Transfers)
		if err != nil {
			return err
		}
		r.TransferCount += len(found)
		oldest = append(oldest, found...)
		slices.SortFunc(oldest, func(a, b status.Transfer) int { return a.Started.Compare(b.Started) })
		oldest = oldest[:min(len(oldest), maxTransfers)]
	}
	for _, t := range oldest {
		r.Transfers = append(r.Transfers, batchOf(t))
	}
	return nil
}

// explain turns a failure to ask into the reactor's status.
func (p *probe) explain(err error, r *reactorReport) {
	switch {
	case errors.Is(err, reactor.ErrClosed):
		r.Status, r.Error = "closed", "The reactor has been closed."
	case err != nil:
		r.Status = "stuck"
		r.Error = "The loop did not answer within " + p.timeout.String() + ". A callback may be blocking it; a goroutine dump shows where."
	}
}

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
