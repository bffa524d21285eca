//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// siw takes the close of a TCP connection that it has not accepted yet for that of
// the listener. It releases the listening socket without an event, and frees an
// endpoint that the id still points to. Destroying the id then makes the kernel use
// freed memory, and until then no other id can have its port. So the id is kept for
// the life of the process, and the embedded provider substitutes for it on the TCP port.

// siwSocket is a TCP socket that siw has for a listener. A wildcard has one for
// each device and family.
type siwSocket struct {
	listener *cmID
	// c is the listener's own id, or its ipv4ID.
	c      *C.struct_rdma_cm_id
	device *device
	addr   tcpAddr
	// A socket counts as lost only once it has been seen. That of a new device may be
	// yet to come, and the kernel would give up the device if we had its port.
	seen bool
	// It must also be missed twice, since deleting a device closes it before we are told.
	missed, lost bool
	substitute   verbs.ID
}

// noteSockets adds those of the siw devices that are new to the listener.
func (id *cmID) noteSockets() {
	for _, d := range id.stack.devices {
		known := slices.ContainsFunc(id.sockets, func(k *siwSocket) bool { return k.device == d })
		if !d.siw || d.lost || known || id.device != nil && id.device != d {
			continue
		}
		var netdev string
		if id.device == nil {
			netdev = d.info.Ports[0].Interface
			if netdev == "" {
				continue
			}
		}
		for _, c := range id.kernelIDs() {
			addr := newTCPAddr(decodeSockaddr(C.rdma_get_local_addr(c)), netdev)
			id.sockets = append(id.sockets, &siwSocket{listener: id, c: c, device: d, addr: addr})
		}
	}
}

// guardSockets begins to watch over a new listener.
func (id *cmID) guardSockets(backlog int) {
	id.backlog, id.stack.guarded[id] = backlog, struct{}{}
	id.noteSockets()
	for _, k := range id.sockets {
		k.update(k.addr.tryBind())
	}
}

// checkSockets looks at all of them on one worker, because a bind takes time in
// proportion to the port's connections.
func (s *stack) checkSockets() {
	if s.checkingSockets {
		return
	}
	var sockets []*siwSocket
	for id := range s.guarded {
		id.noteSockets()
		for _, k := range id.sockets {
			if k.substitute == nil {
				sockets = append(sockets, k)
			}
		}
	}
	if len(sockets) == 0 {
		return
	}
	results := make([]error, len(sockets))
	s.checkingSockets = true
	s.offload(verbs.LaneTeardown, func() {
		for i, k := range sockets {
			results[i] = k.addr.tryBind()
		}
	}, func() {
		s.checkingSockets = false
		for i, k := range sockets {
			if !k.listener.closed.Load() && !k.device.lost {
				k.update(results[i])
			}
		}
	})
}

// update acts on the result of tryBind.
func (k *siwSocket) update(bindErr error) {
	missedBefore := k.missed
	k.seen = k.seen || errors.Is(bindErr, unix.EADDRINUSE)
	k.missed = k.seen && bindErr == nil
	if !k.missed || !missedBefore {
		return
	}
	log := k.listener.stack.host.Logger().With("addr", k.addr.AddrPort, "device", k.device.info.Name, "danger",
		"the kernel uses freed memory, and may crash, when this process exits or the device is deleted")
	err := k.replace()
	if err == nil {
		log.Warn("siw dropped a listening socket, as it does after a port scan, and the embedded provider has taken its place")
	} else if !k.lost {
		log.Error("siw dropped a listening socket, as it does after a port scan; will keep trying to replace it", "error", err)
	}
	k.lost = true
}

func (k *siwSocket) replace() error {
	s := k.listener.stack
	embedded, err := s.openEmbedded()
	if err != nil {
		return err
	}
	id, err := embedded.NewID(verbs.Reliable)
	if err != nil {
		return err
	}
	err = id.SetOptions(verbs.IDOptions{TypeOfService: k.listener.typeOfService})
	if err == nil {
		err = id.(optionBinder).BindWith(k.addr.AddrPort, k.addr.setOptions)
	}
	if err == nil {
		// The embedded provider answers inside the call.
		id.Listen(k.listener.backlog, func(result error) { err = result })
	}
	if err != nil {
		id.Close(nothing)
		return err
	}
	k.substitute, s.substitutes[id] = id, k.listener
	return nil
}

// optionBinder is a reliable ID of the embedded provider.
type optionBinder interface {
	BindWith(addr netip.AddrPort, control func(fd int) error) error
}

func (s *stack) openEmbedded() (_ verbs.Stack, err error) {
	if s.closed {
		return nil, errClosed
	}
	if s.embedded == nil {
		// siw lets the accepting side send first, and raw peers may rely on that.
		s.embedded, err = iwarp.Provider{SendFirstAfter: 100 * time.Millisecond}.Open(s.host, substituteSink{s.sink, s})
	}
	return s.embedded, err
}

// substituteSink gives the events of a substitute to the listener that it replaces.
type substituteSink struct {
	verbs.Sink
	stack *stack
}

func (to substituteSink) CMEvent(e verbs.Event) {
	listener := to.stack.substitutes[e.ID]
	if listener != nil {
		e.ID = listener
	}
	listener = to.stack.substitutes[e.Listener]
	if listener != nil {
		e.Listener = listener
		if listener.loopback.IsValid() && !staysOnThisMachine(e.ID.Path()) {
			_ = e.ID.Reject(nil)
			e.ID.Close(nothing)
			return
		}
	}
	to.Sink.CMEvent(e)
}

// closeSubstitute frees the TCP port at once.
func (k *siwSocket) closeSubstitute() {
	id := k.substitute
	if id != nil {
		k.substitute = nil
		delete(k.listener.stack.substitutes, id)
		id.Close(nothing)
	}
}

// forgetSockets is for a device that is being deleted, whose listeners the kernel
// destroys by itself. A substitute would be in the way of the next device.
func (id *cmID) forgetSockets(d *device) {
	id.sockets = slices.DeleteFunc(id.sockets, func(k *siwSocket) bool {
		if k.device == d {
			k.closeSubstitute()
		}
		return k.device == d
	})
}

// damaged reports whether the kernel would use freed memory to destroy c.
func (id *cmID) damaged(c *C.struct_rdma_cm_id) bool {
	return slices.ContainsFunc(id.sockets, func(k *siwSocket) bool { return k.lost && k.c == c })
}

// releaseSockets closes the substitutes, and returns the ids that are safe to destroy.
func (id *cmID) releaseSockets() []*C.struct_rdma_cm_id {
	for _, k := range id.sockets {
		k.closeSubstitute()
		id.stack.keepChannel = id.stack.keepChannel || k.lost
	}
	return slices.DeleteFunc(id.kernelIDs(), id.damaged)
}
