package iwarp

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// device stands for the machine's whole IP stack.
type device struct {
	stack *stack
	ports []verbs.PortInfo
}

func (d *device) Info() verbs.DeviceInfo {
	if d.ports == nil {
		// The port works even where its addresses cannot be listed.
		_ = d.refresh()
	}
	return verbs.DeviceInfo{
		Name:      "iwarp0",
		Transport: verbs.IWARP,
		Ports:     d.ports,
		Limits: verbs.Limits{
			QPs: maxQueuePairs, QueueDepth: maxQueueDepth, CQDepth: maxCQDepth, SRQDepth: maxSRQDepth,
			Segments: maxSegments, ReadSegments: maxSegments,
			InitiatorDepth: maxReads, ResponderResources: maxReads,
			MessageSize: maxMessage, CompletionVectors: 1,
			ConnectData: maxPrivateData, AcceptData: maxPrivateData, RejectData: maxPrivateData,
		},
		Capabilities: verbs.Capabilities{
			SRQ: true, Windows: true, SendInvalidate: true, SolicitedArming: true,
			Datagrams: true, Multicast: true, InProcess: true, ReceiveLimits: true,
		},
	}
}

func (d *device) refresh() error {
	d.ports = []verbs.PortInfo{{Number: 1, Active: true, MTU: mtu}}
	addrs, err := net.InterfaceAddrs()
	if err != nil {
		return fmt.Errorf("iwarp: list the machine's addresses: %w", err)
	}
	for _, addr := range addrs {
		prefix, err := netip.ParsePrefix(addr.String())
		if err == nil {
			d.ports[0].Addrs = append(d.ports[0].Addrs, prefix.Addr())
		}
	}
	return nil
}

func (d *device) AllocPD(result func(verbs.PD, error)) { result(&domain{stack: d.stack}, nil) }

func (d *device) CreateCQ(cfg verbs.CQConfig, result func(verbs.CQ, error)) {
	result(d.createCQ(cfg))
}

func (d *device) createCQ(cfg verbs.CQConfig) (verbs.CQ, error) {
	if cfg.Vector != 0 {
		return nil, invalid("completion vector %d; the device has only vector 0", cfg.Vector)
	}
	return &completionQueue{stack: d.stack, depth: clamp(cfg.Depth, 1, maxCQDepth), notify: cfg.Notify}, nil
}
