package suite

import (
	"net/netip"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var deviceCases = []Case{
	{"IsListedAndDescribed", deviceIsDescribed},
	{"ClampsSizes", clampsSizes},
	{"RefusesToCloseWhatIsInUse", refusesToCloseWhatIsInUse},
	{"QPNumbersDiffer", qpNumbersDiffer},
}

func deviceIsDescribed(w *world) {
	w.require(w.Provider.Name() != "", "the provider has no name")
	devices := getResult(w.client, "Devices", w.client.stack.Devices)
	i := slices.IndexFunc(devices, func(d verbs.DeviceInfo) bool { return d.Name == w.info.Name })
	w.require(i >= 0 && w.info.Name != "", "Devices lacks %q: %+v", w.info.Name, devices)
	w.require(devices[i].Capabilities == w.can && devices[i].Limits == w.limits, "Devices says %+v, Info says %+v", devices[i], w.info)
	w.require(slices.Contains([]verbs.Transport{verbs.InfiniBand, verbs.RoCE, verbs.IWARP}, w.info.Transport),
		"unknown transport %q", w.info.Transport)

	l := w.limits
	w.require(min(l.QPs, l.QueueDepth, l.CQDepth, l.Segments, l.ReadSegments, l.InitiatorDepth, l.ResponderResources,
		l.MessageSize, l.CompletionVectors, l.ConnectData, l.AcceptData, l.RejectData) > 0, "a limit is missing: %+v", l)
	w.require(!w.can.SRQ || l.SRQDepth > 0, "SRQ is claimed without a depth")
	w.require(w.can.Datagrams || !w.can.Multicast, "Multicast is claimed without Datagrams")

	path := w.client.newID(verbs.Reliable).resolve(w.listen().path().Local).path()
	w.require(path.Device == w.client.device, "two IDs on one device give different Device values")
	w.require(slices.ContainsFunc(devices[i].Ports, func(p verbs.PortInfo) bool { return p.Number == path.Port && p.Active && p.MTU > 0 }),
		"port %d is not among the active ones: %+v", path.Port, devices[i].Ports)
}

func clampsSizes(w *world) {
	// Passing a limit is tried only where the queue would fit in a small machine.
	const affordable = 1 << 15
	n := w.client
	beyond := func(limit int) int { return min(limit, affordable) + 1 }
	fits := func(what string, got, limit int) {
		w.require(got >= min(limit, affordable), "%s: asked for %d of at most %d, got %d", what, beyond(limit), limit, got)
	}
	fits("CQ depth", read(n, n.newCQ(verbs.CQConfig{Depth: beyond(w.limits.CQDepth)}).cq.Depth), w.limits.CQDepth)
	s := n.newSRQ(beyond(w.limits.SRQDepth))
	if s != nil {
		fits("SRQ depth", read(n, s.srq.Depth), w.limits.SRQDepth)
	}

	depth := beyond(w.limits.QueueDepth)
	deep := n.newID(verbs.Reliable).resolve(netip.AddrPortFrom(w.Addr, 9))
	deep.createQP(shape{sizes: verbs.QPSizes{SendDepth: depth, ReceiveDepth: depth, SendSegments: 1, ReceiveSegments: 1}})
	fits("receive depth", deep.sizes.ReceiveDepth, w.limits.QueueDepth)
	w.require(deep.sizes.SendDepth > 0, "granted %+v", deep.sizes)

	const absurd = 1 << 20
	wide := shape{sizes: verbs.QPSizes{SendDepth: 4, ReceiveDepth: 4, SendSegments: absurd, ReceiveSegments: absurd, Inline: absurd}}
	client, server := w.pairOf(wide, wide, terms(nil))
	got := client.sizes
	w.require(min(got.SendSegments, got.ReceiveSegments) > 0 && max(got.SendSegments, got.ReceiveSegments) < absurd, "granted %+v", got)
	w.works(client, server)
}

func refusesToCloseWhatIsInUse(w *world) {
	srq := w.server.newSRQ(4)
	client, server := w.pairOf(shape{}, shape{srq: srq}, terms(nil))
	w.require(server.sends.tryClose() != nil, "closed a CQ that takes a QP's sends")
	w.require(server.receives.tryClose() != nil, "closed a CQ that takes a QP's receives")
	w.require(srq == nil || srq.tryClose() != nil, "closed an SRQ that a QP uses")
	w.require(w.client.tryCall("PD.Close", w.client.pd.Close) != nil, "closed a PD that has a QP")
	w.works(client, server)

	pd := w.client.allocPD()
	w.client.registerIn(pd, make([]byte, 8), 0)
	w.require(w.client.tryCall("PD.Close", pd.Close) != nil, "closed a PD that has a region")
}

func qpNumbersDiffer(w *world) {
	dst, seen := w.listen().path().Local, map[uint32]bool{}
	for range 4 {
		number := w.dialler(dst).number
		w.require(!seen[number], "two open QPs have the number %d", number)
		seen[number] = true
	}
}
