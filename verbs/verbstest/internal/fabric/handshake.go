package fabric

import (
	"bytes"
	"fmt"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// cmTimeout is when the connection manager stops repeating a message.
const cmTimeout = 70 * time.Second

// wrap copies private data as the peer will see it: InfiniBand pads it.
func (i *id) wrap(data []byte, limit int) ([]byte, error) {
	if len(data) > limit {
		return nil, fmt.Errorf("%w: %d bytes, and the limit is %d", verbs.ErrPrivateDataSize, len(data), limit)
	}
	if i.node.isIWARP() {
		return bytes.Clone(data), nil
	}
	return append(bytes.Clone(data), make([]byte, limit-len(data))...), nil
}

func (i *id) setParams(p verbs.ConnParams, dataLimit int) (err error) {
	if i.qp == nil {
		return i.node.fabric.misuse("a handshake without a QP: %w", syscall.EINVAL)
	}
	p.InitiatorDepth = min(p.InitiatorDepth, i.device.limits.InitiatorDepth)
	p.ResponderResources = min(p.ResponderResources, i.device.limits.ResponderResources)
	p.PrivateData, err = i.wrap(p.PrivateData, dataLimit)
	i.params = p
	return err
}

// told is an event with the ID's terms, from its peer's view.
func (i *id) told(kind verbs.EventKind) verbs.Event {
	return verbs.Event{
		Kind: kind, PrivateData: i.params.PrivateData,
		InitiatorDepth: i.params.ResponderResources, ResponderResources: i.params.InitiatorDepth,
	}
}

// await enters a stage that only the peer's answer, or a timeout, ends.
func (i *id) await(s stage, timeout verbs.EventKind) {
	i.stage = s
	i.node.fabric.after(cmTimeout, func() {
		if i.stage == s && !i.device.gone {
			i.hangUp()
			i.raise(verbs.Event{Kind: timeout, Status: statusTimedOut})
		}
	})
}

func (i *id) Connect(p verbs.ConnParams) error {
	err := i.expect("Connect", routeResolved)
	if err != nil {
		return err
	}
	err = i.setParams(p, i.device.limits.ConnectData)
	if err != nil {
		return err
	}
	i.await(connecting, verbs.EventUnreachable)
	far := i.node.findDevice(i.remote.Addr())
	if far != nil {
		i.out = &pipe{from: i.device, to: far}
		i.out.offer(func() bool { return far.request(i) })
	}
	return nil
}

// request reports false if the listener's backlog is full.
func (d *device) request(client *id) bool {
	back, listener := &pipe{from: d, to: client.device}, d.listenerAt(client.remote.Port())
	if listener == nil {
		back.send(func() { client.rejected(verbs.RejectNoListener, nil) })
		return true
	}
	if listener.backlog == 0 {
		return client.stage != connecting
	}
	listener.backlog--
	s := listener.stack
	if listener.closed {
		back.send(func() { client.rejected(verbs.RejectByPeer, nil) })
		return true
	}
	server := d.node.newID()
	server.stage, server.device, server.local, server.remote = requested, d, client.remote, client.local
	server.peer, server.out, client.peer = client, back, server
	unreported := &ticket{server}
	listener.unreported = append(listener.unreported, unreported)
	s.cmEvents.push(func() {
		listener.backlog++
		listener.unreported = without(listener.unreported, unreported)
		if listener.closed || d.gone {
			unreported.Discard()
			return
		}
		s.own(server)
		ev := client.told(verbs.EventConnectRequest)
		ev.ID, ev.Listener = server, listener
		s.sink.CMEvent(ev)
	})
	return true
}

var errAbandoned = fmt.Errorf("the dialler has given up: %w", syscall.ECONNRESET)

func (i *id) Accept(p verbs.ConnParams) error {
	err := i.expect("Accept", requested, abandoned)
	if err != nil {
		return err
	}
	err = i.setParams(p, i.device.limits.AcceptData)
	if err != nil {
		return err
	}
	if i.stage == abandoned {
		return errAbandoned
	}
	if i.qp.state == verbs.QPFailed {
		return fmt.Errorf("the QP has failed: %w", syscall.EINVAL)
	}
	i.params.RetryCount = i.peer.params.RetryCount
	i.await(accepted, verbs.EventUnreachable)
	i.qp.connect()
	i.out.send(i.peer.answered)
	return nil
}

func (i *id) answered() {
	if i.socket != nil {
		i.socket.ended(verbs.RejectByPeer, []byte{0})
		return
	}
	if i.stage != connecting {
		return
	}
	if i.qp.state == verbs.QPFailed {
		i.hangUp()
		i.raise(verbs.Event{Kind: verbs.EventConnectError, Status: statusReset})
		return
	}
	i.stage = established
	i.qp.connect()
	i.raise(i.peer.told(verbs.EventEstablished))
	f := i.node.fabric
	if !i.node.isIWARP() && f.oneIn(8) {
		// The confirmation is lost, so that messages or a disconnect overtake it.
		f.after(f.upTo(10*time.Millisecond), func() { i.out.send(i.peer.NoteEarlyReceive) })
		return
	}
	i.out.send(i.peer.NoteEarlyReceive)
}

// NoteEarlyReceive implements [verbs.EarlyReceiver].
func (i *id) NoteEarlyReceive() {
	if i.stage == accepted {
		i.stage = established
		i.raise(verbs.Event{Kind: verbs.EventEstablished})
	}
}

func (i *id) Reject(data []byte) error {
	err := i.expect("Reject", requested, abandoned)
	if err != nil {
		return err
	}
	data, err = i.wrap(data, i.device.limits.RejectData)
	if err != nil {
		return err
	}
	if i.stage == abandoned {
		return errAbandoned
	}
	i.stage = ended
	i.out.send(func() { i.peer.rejected(verbs.RejectByPeer, data) })
	return nil
}

func (i *id) rejected(reason int, data []byte) {
	if i.socket != nil {
		i.socket.ended(reason, data)
		return
	}
	if i.stage == requested {
		i.stage = abandoned
	}
	if i.stage != connecting && i.stage != accepted && i.stage != established {
		return
	}
	if i.node.isIWARP() && reason == verbs.RejectNoListener {
		reason = statusRefused
	} else if i.node.isIWARP() {
		reason = statusReset
	}
	i.stage = ended
	i.qp.fail()
	i.raise(verbs.Event{Kind: verbs.EventRejected, Status: reason, PrivateData: data})
}
