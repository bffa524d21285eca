package simulated

import (
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func (w *world) fault() { w.lastFault = w.fabric.Now() }

// faulty reports whether a fault is in force.
func (w *world) faulty() bool {
	return w.cut || w.injecting || slices.ContainsFunc(w.machines, func(m *machine) bool {
		return m.frozen || slices.ContainsFunc(m.devices, func(a *adapter) bool { return a.removed || a.down })
	})
}

func (w *world) setCut(cut bool) {
	w.note("the link is cut: %t", cut)
	w.fault()
	w.cut = cut
	if cut {
		w.fabric.Cut(w.machines[0].Node, w.machines[1].Node)
	} else {
		w.fabric.Mend(w.machines[0].Node, w.machines[1].Node)
	}
}

func (w *world) setFrozen(m *machine, frozen bool) {
	w.note("%v is frozen: %t", m.devices[0].addr, frozen)
	w.fault()
	m.frozen = frozen
	if frozen {
		m.Freeze()
	} else {
		m.Thaw()
	}
}

func (w *world) raise(m *machine, a *adapter, kind verbs.DeviceEventKind) {
	if a.removed {
		return
	}
	w.note("%v: %v", a.addr, kind)
	w.fault()
	m.Raise(a.addr, kind)
	switch kind {
	case verbs.DeviceRemoved, verbs.DeviceFatal:
		a.removed, a.down = kind == verbs.DeviceRemoved, false
	case verbs.PortDown, verbs.PortUp:
		a.down = kind == verbs.PortDown
	default:
	}
}

func raising(kinds ...verbs.DeviceEventKind) func(*world, rng) {
	return func(w *world, d rng) {
		m := oneOf(d, w.machines...)
		w.raise(m, oneOf(d, m.devices...), oneOf(d, kinds...))
	}
}

// inject leaves out lost and repeated completions, which no device produces.
func (w *world) inject(d rng) {
	chance := func() float64 { return oneOf(d, 0, 0, 0.02, 0.15) }
	faults := verbstest.Faults{
		Calls: chance(), Posts: chance() / 4, MaxDelay: oneOf(d, 100*time.Microsecond, 20*time.Millisecond),
		Events:      verbstest.Chances{Fail: chance(), Drop: chance(), Delay: chance(), Duplicate: chance(), Reorder: chance()},
		Completions: verbstest.Chances{Fail: chance() / 4, Delay: chance(), Reorder: chance()},
	}
	m := oneOf(d, w.machines...)
	w.note("%v injects %+v", m.devices[0].addr, faults)
	w.injecting, w.refusedPosts = true, w.refusedPosts || faults.Posts > 0
	w.require(m.faulty.Set(faults) == nil, "bad faults")
}

// endFaults ends every fault.
func (w *world) endFaults() {
	if !w.faulty() {
		return
	}
	w.note("all faults end")
	w.setCut(false)
	w.injecting = false
	for _, m := range w.machines {
		w.require(m.faulty.Set(verbstest.Faults{}) == nil, "bad faults")
		m.frozen = false
		m.Thaw()
		for _, a := range m.devices {
			if a.removed {
				a.removed = false
				m.AddDevice(a.addr)
			} else if a.down {
				w.raise(m, a, verbs.PortUp)
			}
		}
	}
}

func (w *world) closeProcess(p *process) {
	w.note("%s closes", p.name)
	p.closed = true
	_ = p.Close()
}
