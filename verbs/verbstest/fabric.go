package verbstest

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest/internal/fabric"
)

// Fabric is a simulated network of machines with RDMA devices. A reactor on one
// of its nodes has no goroutine and no real clock: its loop, workers, timers and
// jitter are stepped by the fabric, so that the same seed and the same calls give
// the same schedule, and a timeout costs no time.
//
// A fabric, and all that runs on it, is for one goroutine. Nothing happens except
// inside Step, RunUntil and Advance, and inside calls that wait for a reactor,
// such as conn.Dial. Those are for use outside callbacks; the other methods may
// be called in callbacks too. Cancelling a context is part of the schedule, but a
// context's deadline is on the real clock.
type Fabric struct{ inner *fabric.Fabric }

// NewFabric returns a fabric without nodes.
func NewFabric(seed uint64) *Fabric { return &Fabric{fabric.New(seed)} }

// Now reads the simulated clock.
func (f *Fabric) Now() time.Time { return f.inner.Now() }

// Step does one thing, such as a turn of a loop or the delivery of a packet, and
// moves the clock as far as that needs. It reports false if nothing can happen.
func (f *Fabric) Step() bool { return f.inner.Step(fabric.Forever) }

// RunUntil steps until finished reports true, or reports false once limit has
// passed on the simulated clock.
func (f *Fabric) RunUntil(limit time.Duration, finished func() bool) bool {
	return f.inner.RunUntil(f.Now().Add(limit), finished)
}

// Advance steps until d has passed on the simulated clock.
func (f *Fabric) Advance(d time.Duration) { f.RunUntil(d, func() bool { return false }) }

// Cut holds up all traffic between two nodes, and tells neither.
func (f *Fabric) Cut(a, b *Node) { f.inner.SetCut(a.inner, b.inner, true) }

// Mend undoes Cut. What has not timed out meanwhile arrives.
func (f *Fabric) Mend(a, b *Node) { f.inner.SetCut(a.inner, b.inner, false) }

// Conditions describe a bad link. The zero value is a good one.
type Conditions struct {
	// Delay is added each way.
	Delay time.Duration
	// Loss is the chance, below 1, that a request or an answer has to be sent again. That
	// takes 200 ms and doubles each time, and holds up what follows on its connection.
	Loss float64
	// BlackHole, if not zero, is the largest payload that gets through. A larger one holds up
	// its connection, as on a path whose MTU is smaller than its ends believe.
	BlackHole int
}

// SetConditions makes the link between two nodes worse, or better again.
func (f *Fabric) SetConditions(a, b *Node, c Conditions) {
	if c.Loss >= 1 {
		panic("verbstest: Loss must be below 1; use Cut")
	}
	f.inner.SetConditions(a.inner, b.inner, fabric.Conditions(c))
}

// Resources counts what is open on a fabric. All are zero once every reactor has
// ended.
type Resources struct {
	Loops, Stacks, IDs, QPs, CQs, SRQs, PDs, Regions, Windows int
}

// Live counts what is open now.
func (f *Fabric) Live() Resources { return Resources(f.inner.Live) }

// MissedReceives counts the messages that found no receive posted, which a
// protocol with credits never lets happen.
func (f *Fabric) MissedReceives() int { return f.inner.MissedReceives }

// Strays returns the payloads that have reached a QP which is connected to another, and
// which dropped them. That happens when networks have the same addresses.
func (f *Fabric) Strays() [][]byte { return f.inner.Strays }

// Err describes the first 16 breaches of the contract of package verbs, or is
// nil: a queue that overflowed, a wrong local key, the closing of what is in use,
// a call on what is closed, and the like.
func (f *Fabric) Err() error { return f.inner.Err() }

// Node is a machine on a [Fabric]. Its methods are for the fabric's goroutine.
// They panic on an address that does not suit them, as a mistake in the test.
type Node struct{ inner *fabric.Node }

// AddNode adds a machine that has a device at each address. InfiniBand and RoCE
// devices have windows, atomics and immediate data, and retry a send that finds no
// receive. iWARP ones behave like siw: they have no windows,
// atomics or immediate data, complete a send before it arrives, and end the
// connection if it finds no receive. None has datagrams.
func (f *Fabric) AddNode(transport verbs.Transport, addrs ...netip.Addr) *Node {
	if transport != verbs.InfiniBand && transport != verbs.RoCE && transport != verbs.IWARP {
		panic(fmt.Sprintf("verbstest: unknown transport %q; use verbs.InfiniBand, verbs.RoCE or verbs.IWARP", transport))
	}
	n := &Node{f.inner.AddNode(transport)}
	for _, addr := range addrs {
		n.AddDevice(addr)
	}
	return n
}

// Provider is the value for reactor.Config.Provider. Any number of reactors may
// share it.
func (n *Node) Provider() verbs.Provider { return n.inner }

// Freeze stops the node's reactors, like a suspended process. Its devices go on.
func (n *Node) Freeze() { n.inner.SetFrozen(true) }

// Thaw undoes Freeze.
func (n *Node) Thaw() { n.inner.SetFrozen(false) }

// AddDevice adds a device at an address that no other on the fabric has. An iWARP
// device may share one with a device of another transport, so that two nodes can stand
// for one machine under reactor.Any.
func (n *Node) AddDevice(addr netip.Addr) { panicOn(n.inner.AddDevice(addr)) }

// Port describes a device that has no IP address, which only pairing can use.
type Port struct {
	// Network names the fabric that it is plugged into. Ports of different ones never
	// reach each other, and get the same addresses in the order in which they are added.
	// The devices with IP addresses are on the one without a name.
	Network string
	// MTU is in bytes, and zero means 1,024. Speed is in Gbit/s.
	MTU, Speed int
}

// AddPort adds such a device to an InfiniBand or RoCE node. It returns the GID, which
// stands for its address in RemoveDevice and Raise.
func (n *Node) AddPort(p Port) netip.Addr {
	p.MTU = cmp.Or(p.MTU, 1024)
	return n.inner.AddPort(fabric.Port(p))
}

// RemoveDevice unplugs the device at addr. It flushes nothing and tells no peer.
func (n *Node) RemoveDevice(addr netip.Addr) { n.Raise(addr, verbs.DeviceRemoved) }

// Raise makes an event happen to the device at addr, with its effects. PortDown
// holds up traffic until PortUp, DeviceFatal replaces the device with a fresh one,
// and the error of a CQ, SRQ or QP breaks one that the seed picks, if there is
// any. SRQLimit and QPLastWQE cannot be raised.
func (n *Node) Raise(addr netip.Addr, kind verbs.DeviceEventKind) { panicOn(n.inner.Raise(addr, kind)) }

func panicOn(err error) {
	if err != nil {
		panic("verbstest: " + err.Error())
	}
}
