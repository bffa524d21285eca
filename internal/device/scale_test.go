package device_test

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"go.opentelemetry.io/otel/metric/noop"

	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// many is far more than a turn of the loop, with its three rounds of 256 jobs, may deal with.
const many, perTurn = 100_000, 2000

// rig is a hub on a simulated loop. Its provider only counts calls, because the
// fabric's own cost for each would grow with their number.
type rig struct {
	*device.Hub
	t      *testing.T
	fabric *verbstest.Fabric
	loop   *loop.Loop
	sink   verbs.Sink
	// work counts the calls into the provider and the owners, and open the
	// provider's objects.
	work, open int
	lastQP     uint32
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, fabric: verbstest.NewFabric(1)}
	node := r.fabric.AddNode(verbs.RoCE, netip.MustParseAddr("192.0.2.1"))
	buffers, err := pool.Config{BufferSize: 1024}.Resolve()
	bed.Must(t, err)
	metrics, err := tracing.NewMetrics(noop.NewMeterProvider())
	bed.Must(t, err)
	r.loop, err = loop.New(loop.Config{Simulator: node.Provider().(loop.Simulated).Simulator()})
	bed.Must(t, err)
	r.Hub, err = device.Open(r.loop, provider{rig: r}, device.Config{Pool: buffers}, metrics)
	bed.Must(t, err)
	t.Cleanup(func() {
		closed := false
		r.run("closing the hub", func() { r.Close(func() { closed = true }) }, func() bool { return closed })
		if r.open != 0 {
			t.Errorf("%d objects are still open", r.open)
		}
	})
	return r
}

// run starts something on the loop, and checks each step until it has finished.
func (r *rig) run(what string, start func(), finished func() bool) {
	r.t.Helper()
	r.loop.Post(start)
	most := 0
	if !r.fabric.RunUntil(time.Minute, func() bool {
		most, r.work = max(most, r.work), 0
		return finished()
	}) || most > perTurn {
		r.t.Errorf("%s: finished %t, with up to %d calls in one turn", what, finished(), most)
	}
}

type provider struct {
	verbs.Provider
	rig *rig
}

func (p provider) Open(_ verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	p.rig.sink = sink
	return stack{}, nil
}

func (provider) Name() string { return "test" }

type stack struct{ verbs.Stack }

func (stack) Close(done func()) { done() }

type adapter struct{ rig *rig }

func (adapter) Info() verbs.DeviceInfo {
	return verbs.DeviceInfo{Limits: verbs.Limits{QueueDepth: 1 << 10, SRQDepth: 1 << 20}, Capabilities: verbs.Capabilities{SRQ: true, RNRRetry: true}}
}

func (a adapter) AllocPD(result func(verbs.PD, error)) {
	result(&domain{rig: a.rig.count(1)}, nil)
}

func (a adapter) CreateCQ(cfg verbs.CQConfig, result func(verbs.CQ, error)) {
	result(&cq{rig: a.rig.count(1), depth: cfg.Depth}, nil)
}

func (r *rig) count(opened int) *rig {
	r.work, r.open = r.work+1, r.open+opened
	return r
}

type domain struct {
	verbs.PD
	rig *rig
}

func (d *domain) Close(result func(error)) {
	d.rig.count(-1)
	result(nil)
}

func (d *domain) CreateSRQ(cfg verbs.SRQConfig, result func(verbs.SRQ, error)) {
	result(&srq{rig: d.rig.count(1), depth: cfg.Depth}, nil)
}

func (d *domain) Register(_ []byte, _ verbs.Access, done func(verbs.MR, error)) {
	d.rig.count(1).loop.Defer(func() { done(&mr{rig: d.rig}, nil) })
}

type mr struct {
	verbs.MR
	rig *rig
}

func (*mr) LocalKey() uint32         { return 1 }
func (m *mr) Close(done func(error)) { m.rig.count(-1).loop.Defer(func() { done(nil) }) }

type cq struct {
	verbs.CQ
	rig   *rig
	depth int
}

func (c *cq) Depth() int { return c.depth }

func (c *cq) Close(result func(error)) {
	c.rig.count(-1)
	result(nil)
}

func (*cq) Poll([]verbs.Completion) (int, error) { return 0, nil }
func (*cq) Arm(verbs.ArmMode) error              { return nil }

type srq struct {
	verbs.SRQ
	rig   *rig
	depth int
}

func (q *srq) Depth() int { return q.depth }

func (q *srq) Close(result func(error)) {
	q.rig.count(-1)
	result(nil)
}

type id struct {
	verbs.ID
	rig *rig
}

func (i *id) Path() verbs.Path  { return verbs.Path{Device: adapter{i.rig}, Port: 1} }
func (i *id) Close(done func()) { i.rig.count(-1).loop.Defer(done) }

func (i *id) CreateQP(_ verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	i.rig.count(0).lastQP++
	result(&qp{number: i.rig.lastQP, sizes: cfg.Sizes}, nil)
}

type qp struct {
	verbs.QP
	number uint32
	sizes  verbs.QPSizes
}

func (q *qp) Number() uint32       { return q.number }
func (q *qp) Sizes() verbs.QPSizes { return q.sizes }

// qpOwner closes its QP when that fails.
type qpOwner struct {
	device.QPOwner
	rig   *rig
	qp    *device.QP
	cause error
}

func (e *qpOwner) Failed(cause error) {
	e.rig.count(0)
	if e.cause == nil {
		e.cause = cause
		e.qp.Close(func() { e.qp.Shrink(e.qp.Committed()) })
	}
}

func (r *rig) admit(n int) []*qpOwner {
	var all []*qpOwner
	r.run("admitting", func() {
		for range n {
			e := &qpOwner{rig: r}
			r.open++
			r.Admit(&id{rig: r}, device.Spec{Sizes: verbs.QPSizes{SendDepth: 128}, Shared: true, Buffers: 3}, e, func(q *device.QP, err error) {
				bed.Must(r.t, err)
				e.qp, all = q, append(all, e)
			})
		}
	}, func() bool { return len(all) == n })
	return all
}

func (r *rig) raise(kind verbs.DeviceEventKind) {
	r.run(kind.String(), func() {
		r.sink.DeviceEvent(verbs.DeviceEvent{Kind: kind, Device: adapter{r}, Port: 1})
	}, func() bool { return len(r.Devices()) == 0 })
}

func TestManyQPsOpenAndFailInBatches(t *testing.T) {
	for _, kind := range []verbs.DeviceEventKind{verbs.PortDown, verbs.DeviceRemoved} {
		r := newRig(t)
		all := r.admit(many)
		r.raise(kind)
		for _, e := range all {
			failure, ok := errors.AsType[*verbs.DeviceError](e.cause)
			if !ok || failure.Event != kind {
				t.Fatalf("after %v, a QP ended with %v", kind, e.cause)
			}
		}
	}
}

func TestManyRegionsAreDeregisteredInBatches(t *testing.T) {
	r := newRig(t)
	d, registered, memory := r.admit(1)[0].qp.Device(), 0, make([]byte, 1)
	for range many {
		d.Register(device.NewRegion(memory, 0), func(error) { registered++ })
	}
	r.work = 0
	r.run("registering", func() {}, func() bool { return registered == many })
	r.raise(verbs.DeviceRemoved)
}

type loan struct {
	rig     *rig
	revokes int
}

func (l *loan) Revoke() {
	l.rig.count(0)
	l.revokes++
}

func TestManyWaitersAndLoansOfOneRegionGoInBatches(t *testing.T) {
	r := newRig(t)
	d, region := r.admit(1)[0].qp.Device(), device.NewRegion(make([]byte, 1), 0)
	var loans []*loan
	region.Acquire()
	r.run("registering", func() {
		for range many {
			d.Register(region, func(error) {
				loans = append(loans, &loan{rig: r.count(0)})
				region.AddLoan(loans[len(loans)-1])
			})
		}
	}, func() bool { return len(loans) == many })
	for i := 0; i < many; i += 2 {
		region.RemoveLoan(loans[i])
	}
	began := r.fabric.Now()
	r.run("releasing", region.Release, func() bool { return r.fabric.Now().Sub(began) > time.Second })
	for i, l := range loans {
		if l.revokes != i%2 {
			t.Fatalf("loan %d was revoked %d times", i, l.revokes)
		}
	}
	region.Drop()
	r.raise(verbs.DeviceRemoved)
	bed.Receive(t, region.Done())
}
