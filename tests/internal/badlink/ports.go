package badlink

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// Providers returns the RDMA and the Fallback of one reactor's reactor.Any. The first has two
// ports without an IP address. Their queue pairs are the embedded provider's, and both ends
// of one dial the switch.
func Providers(switchAddr netip.AddrPort) (rdma, fallback verbs.Provider) {
	m := &machine{switchAddr: switchAddr}
	return ports{m}, sockets{machine: m}
}

// machine is what the two providers share.
type machine struct {
	switchAddr netip.AddrPort
	// justConnected is set during the callback of a connection's ConnectQP.
	justConnected *pairedID
}

type ports struct{ machine *machine }

func (ports) Name() string { return "ports" }

func (p ports) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	s := &portStack{Sink: sink, machine: p.machine, ids: map[verbs.ID]*pairedID{}}
	var err error
	s.Stack, err = iwarp.Provider{Revision1: true}.Open(host, s)
	return s, err
}

// portStack is also the sink of the stack that it wraps.
type portStack struct {
	verbs.Stack
	verbs.Sink
	machine *machine
	ids     map[verbs.ID]*pairedID
}

func (s *portStack) Devices(result func([]verbs.DeviceInfo, error)) { result(nil, nil) }

func (s *portStack) NewID(service verbs.Service) (verbs.ID, error) {
	id, err := s.Stack.NewID(service)
	return unaddressedID{id}, err
}

type unaddressedID struct{ verbs.ID }

func (unaddressedID) Bind(netip.AddrPort) error                    { return syscall.ENODEV }
func (unaddressedID) ResolveAddr(netip.Addr, netip.AddrPort) error { return syscall.ENODEV }

func (s *portStack) PortAddresses() (all []verbs.PortAddress) {
	for port := 1; port <= 2; port++ {
		all = append(all, verbs.PortAddress{
			Device: "ports", Port: port, Kind: verbs.AddressInfiniBand, LID: uint16(port), MTU: 1024, Speed: 100,
			GID: netip.AddrFrom16([16]byte{0xfe, 0x80, 15: byte(port)}),
		})
	}
	return all
}

func (s *portStack) NewPairedID(verbs.PortAddress) (verbs.PairedID, error) {
	id, err := s.Stack.NewID(verbs.Reliable)
	if err != nil {
		return nil, err
	}
	// The embedded provider has taken both steps when its calls return.
	err = errors.Join(id.ResolveAddr(netip.Addr{}, s.machine.switchAddr), id.ResolveRoute())
	if err != nil {
		id.Close(func() {})
		return nil, err
	}
	s.ids[id] = &pairedID{ID: id, stack: s}
	return s.ids[id], nil
}

func (s *portStack) CMEvent(ev verbs.Event) {
	id := s.ids[ev.ID]
	switch {
	case ev.Kind == verbs.EventAddrResolved, ev.Kind == verbs.EventRouteResolved:
	case ev.Kind == verbs.EventEstablished:
		id.connected(nil)
	case id.socket != nil:
		id.socket.end()
	default:
		id.connected(cmp.Or[error](ev.Cause, syscall.ECONNRESET))
	}
}

type pairedID struct {
	verbs.ID
	stack *portStack
	// done is the callback of an unfinished ConnectQP.
	done    func(error)
	isProbe bool
	socket  *socket
}

func (i *pairedID) CreateQP(pd verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	i.isProbe = cfg.Sizes.SendDepth == 1
	i.ID.CreateQP(pd, cfg, result)
}

func (i *pairedID) ConnectQP(p verbs.PairedParams, done func(error)) {
	i.done = done
	data, err := binary.Append(nil, binary.BigEndian, route{p.PSN, p.RemotePSN})
	if err == nil {
		err = i.Connect(verbs.ConnParams{PrivateData: data, InitiatorDepth: p.InitiatorDepth, ResponderResources: p.ResponderResources})
	}
	if err != nil {
		i.connected(err)
	}
}

func (i *pairedID) connected(err error) {
	done := i.done
	if done == nil {
		return
	}
	i.done = nil
	if !i.isProbe {
		i.stack.machine.justConnected = i
	}
	done(err)
	i.stack.machine.justConnected = nil
}

func (i *pairedID) Close(done func()) {
	delete(i.stack.ids, i.ID)
	i.ID.Close(func() {
		i.connected(syscall.ECANCELED)
		done()
	})
}
