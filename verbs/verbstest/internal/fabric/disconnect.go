package fabric

import "github.com/rdmareactor/rdmareactor/verbs"

func (i *id) Disconnect() error {
	err := i.expect("Disconnect", accepted, established, disconnecting, owingDisconnect, ended)
	if err != nil {
		return err
	}
	if i.qp != nil {
		i.qp.fail()
	}
	switch i.stage {
	case accepted, established:
		i.await(disconnecting, verbs.EventDisconnected)
		i.out.send(i.peer.peerDisconnected)
	case owingDisconnect:
		i.hangUp()
	default:
	}
	return nil
}

// hangUp ends the ID's part in whatever it is in, and tells the peer.
func (i *id) hangUp() {
	was := i.stage
	i.stage = ended
	switch was {
	case listening:
		for _, request := range i.unreported {
			request.Discard()
		}
	case connecting:
		if i.out != nil {
			i.out.send(i.giveUp)
		}
	case requested, accepted:
		i.out.send(func() { i.peer.rejected(verbs.RejectByPeer, nil) })
	case established:
		i.out.send(i.peer.peerDisconnected)
	case owingDisconnect:
		i.out.send(i.peer.disconnectAnswered)
	default:
	}
}

// giveUp follows a request down its pipe, and so finds the peer if there is one.
func (i *id) giveUp() {
	if i.peer != nil {
		i.peer.rejected(verbs.RejectTimeout, nil)
	}
}

// peerDisconnected leaves the QP as it is, except on iWARP.
func (i *id) peerDisconnected() {
	switch {
	case i.stage != accepted && i.stage != established:
		i.disconnectAnswered()
		i.out.send(i.peer.disconnectAnswered)
	case i.node.isIWARP():
		i.qp.fail()
	default:
		i.stage = owingDisconnect
		i.raise(verbs.Event{Kind: verbs.EventDisconnected})
	}
}

func (i *id) disconnectAnswered() {
	if i.stage == disconnecting {
		i.stage = ended
		i.raise(verbs.Event{Kind: verbs.EventDisconnected})
	}
}

// closeStream is what the failure of a QP means on iWARP.
func (i *id) closeStream() {
	if i.stage == accepted || i.stage == established {
		i.stage = ended
		i.raise(verbs.Event{Kind: verbs.EventDisconnected})
		i.out.send(i.peer.peerDisconnected)
	}
}
