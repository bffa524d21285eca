package connect

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Link is one attempt at a connection: an ID and its queue pair.
type Link struct {
	network  *Network
	cfg      *Config
	owner    Owner
	counters *endpoint.Counters
	provider *device.Provider
	id       verbs.ID

	// Route is as much as is known of where the ID stands.
	Route verbs.Path
	// QP is nil before the handshake.
	QP *endpoint.QP
	// Limits has its Device once that is known. The rest of it, and the fields below,
	// are set by the handshake.
	Limits endpoint.Limits
	Peer   wire.Terms
	// ResponderDepth is how many of the peer's Reads may be in flight.
	ResponderDepth int
	// Fallback is why a dial did not connect on the preferred provider.
	Fallback error
	// Ticket is that of a resumable connection: in the welcome on its first link, and
	// in the hello on a later one.
	Ticket *wire.Ticket
	// target is the address that was dialled, and Host the name that led to it.
	target netip.AddrPort
	Host   string

	// resolveFailed gets the failures of resolution, of which resolveErr is the last.
	resolveFailed func(error)
	resolveErr    error
	// refusal is the listener's, if it gave one.
	refusal *wire.Refusal
	// violation is what was wrong with a frame that overtook the end of the handshake.
	violation error

	dialled, handshakeSent, opened bool
	// racing means that the dialler's first frame commits. At a dialler it also means that
	// the hello is one of several.
	racing bool
	// offered is the version in our hello.
	offered uint8
	// mustDisconnect means that the transport is, or was, connected.
	mustDisconnect  bool
	closing, closed bool
	// abandoned means that the owner has gone on without the link.
	abandoned bool
}

// NewLink returns a link for a Dialer or a Request to use.
func (n *Network) NewLink(cfg *Config, owner Owner, counters *endpoint.Counters) *Link {
	return &Link{network: n, cfg: cfg, owner: owner, counters: counters}
}

// DeviceName returns the name of the link's device, if it has one yet.
func (l *Link) DeviceName() string {
	if l.Limits.Device == nil {
		return ""
	}
	return l.Limits.Device.Name
}

// Provider returns the name of the link's provider, if it has one yet.
func (l *Link) Provider() string {
	if l.provider == nil {
		return ""
	}
	return l.provider.Name
}

// Describe adds what is known of the link to a step.
func (l *Link) Describe(step *tracing.Step) {
	step.Local, step.Device, step.Provider, step.Fallback = l.Route.Local, l.DeviceName(), l.Provider(), l.Fallback
	step.Pairing = l.Route.Pairing
	if l.Route.Remote.IsValid() {
		step.Remote = l.Route.Remote
	}
}

func (l *Link) in(state fsm.State) bool { return !l.closed && !l.abandoned && l.owner.State() == state }

func (l *Link) fail(err error) { l.owner.Fire(fsm.Fail, err) }

// noteRoute reads what the ID has learnt.
func (l *Link) noteRoute() {
	l.Route = l.id.Path()
	if l.Limits.Device == nil && l.Route.Device != nil {
		l.Limits.Device = l.network.engine.Hub().Describe(l.Route.Device)
	}
}

// prepare gets the link its queue pair and receives, and then sends our half of the
// handshake.
func (l *Link) prepare(send func() error) {
	device := l.Limits.Device
	if l.cfg.Immediate && device != nil && !device.Capabilities.Immediate {
		l.fail(fmt.Errorf("%s has no immediate data: %w", device.Name, errors.ErrUnsupported))
		return
	}
	state, cfg := l.owner.State(), l.cfg.QPConfig
	if cfg.Raw != nil && cfg.Raw.Depth == 0 {
		cfg.Raw = &endpoint.RawConfig{Lists: l.owner.Scatter()}
		if !l.in(state) {
			return
		}
	}
	l.QP = endpoint.NewQP(l.network.queues, cfg, &l.Limits, l.counters, l)
	l.QP.Create(l.id, func(err error) {
		if !l.in(state) {
			return
		}
		if err == nil {
			err = send()
			l.handshakeSent = err == nil
		}
		if err != nil {
			l.fail(err)
		}
	})
}

func (l *Link) params(initiatorDepth, responderDepth int) verbs.ConnParams {
	l.Limits.ReadDepth = min(initiatorDepth, l.Limits.Device.Limits.InitiatorDepth)
	l.ResponderDepth = min(responderDepth, l.Limits.Device.Limits.ResponderResources)
	return verbs.ConnParams{
		InitiatorDepth: l.Limits.ReadDepth, ResponderResources: l.ResponderDepth,
		RetryCount: l.cfg.RetryCount, RNRRetryCount: l.cfg.RNRRetryCount,
	}
}

// Fetches reports whether we Read what a peer lends. That needs a device on which a
// Read can fill memory that no peer may write. An iWARP provider that does not say
// so, and has no windows, is assumed not to be one.
func (l *Link) Fetches() bool {
	d := l.Limits.Device
	return l.Limits.ReadDepth > 0 && !d.Capabilities.ReadNeedsRemoteWrite && (d.Transport != verbs.IWARP || d.Capabilities.Windows)
}

func (l *Link) mayShareMemory() bool {
	return l.network.engine.Config().SharedMemory.On && isLocal(l.Route.Local.Addr(), l.Route.Remote.Addr())
}

// SharesMemory reports whether both ends have agreed to try shared memory.
func (l *Link) SharesMemory() bool { return l.Peer.SharedMemory && l.mayShareMemory() }

// Resumable reports whether both ends of a first link have agreed to resume.
func (l *Link) Resumable() bool { return l.cfg.Resumable && l.Peer.Resumable }

// NeedsSecuring reports whether a first link has more to do before its connection opens.
// A resumable dial waits to hear from the listener, which could not resume it before that.
func (l *Link) NeedsSecuring() bool { return l.cfg.TLS || l.dialled && l.Resumable() }

// MoveTo gives the link to another connection.
func (l *Link) MoveTo(owner Owner) { l.owner = owner }

// Abandon stops the link, and keeps its events from its owner.
func (l *Link) Abandon() {
	l.abandoned = true
	l.Stop()
}

// Dialled reports whether this is the end that dialled.
func (l *Link) Dialled() bool { return l.dialled }

func (l *Link) frameSize() int { return l.network.engine.Config().Devices.Pool.BufferSize }

func (l *Link) largestAccepted() int {
	return min(l.cfg.MaxMessageSize, l.network.engine.Config().MaxReassembly)
}

// answersUpdates reports whether the connection can have Writes that need a proof.
func (l *Link) answersUpdates() bool {
	return l.Limits.Device.Transport == verbs.IWARP && !l.cfg.TLS
}

// offer wraps the application's private data in our terms.
func (l *Link) offer(data []byte) []byte {
	if l.cfg.Raw != nil {
		return data
	}
	_, granted, _ := l.QP.Credits()
	terms := wire.Terms{
		Version: wire.Version1, Racing: l.racing, Reads: l.Fetches(), FrameSize: l.frameSize(), MaxMessage: l.largestAccepted(),
		Credits: granted, Heartbeat: l.cfg.HeartbeatTimeout, Data: data, TLS: l.cfg.TLS, Resumable: l.cfg.Resumable,
	}
	if !l.dialled {
		terms.Version, terms.SharedMemory = min(l.Peer.Version, wire.Version), l.SharesMemory()
		if l.Ticket == nil && l.Resumable() {
			l.Ticket = newTicket()
		}
		terms.Resumable, terms.Ticket = l.Resumable() && l.Peer.Ticket == nil, l.Ticket
		terms.Answers = l.answersUpdates() && l.Peer.Answers
		return terms.Welcome()
	}
	// A listener that opened a resumable connection for a dial that is given up would wait for it to resume.
	terms.Commits = l.Limits.Device.Capabilities.DiallerSendsFirst || terms.Resumable && l.Ticket == nil
	terms.SharedMemory, terms.Ticket = l.mayShareMemory(), l.Ticket
	if l.racing || terms.Commits || terms.SharedMemory || terms.TLS || terms.Resumable {
		terms.Version = wire.Version2
	}
	l.offered, terms.Answers = terms.Version, l.answersUpdates()
	terms.Trace = l.owner.SpanContext()
	return terms.Hello()
}

// agree takes in the peer's terms.
func (l *Link) agree(peer wire.Terms) {
	l.Peer, l.Peer.Data = peer, bytes.Clone(peer.Data)
	if l.Ticket == nil {
		l.Ticket = peer.Ticket
	}
	l.Limits.Segments, l.Limits.Raw = l.QP.Segments(), l.cfg.Raw != nil
	if l.Limits.Raw {
		l.Limits.MaxMessage = min(l.cfg.MaxMessageSize, l.Limits.Device.Limits.MessageSize)
		return
	}
	l.QP.AddCredits(peer.Credits)
	l.Limits.AnswersUpdates = l.answersUpdates() && peer.Answers
	l.Limits.MaxMessage = min(l.largestAccepted(), peer.MaxMessage)
	l.Limits.FrameBody = min(l.frameSize(), peer.FrameSize) - wire.HeaderSize
}

// HandshakeTimeout returns the error for a step of the handshake that took too long.
func (l *Link) HandshakeTimeout() error {
	err := fmt.Errorf("%w after %v", cause.ErrHandshakeTimeout, l.cfg.HandshakeTimeout)
	switch {
	case l.racing && !l.dialled && l.mustDisconnect:
		return fmt.Errorf("%w: the dialler did not commit to this attempt", err)
	case l.resolveErr != nil:
		return fmt.Errorf("%w: %w", err, l.resolveErr)
	case l.dialled && l.handshakeSent && l.QP.Unanswered():
		return fmt.Errorf("%w: the server took the TCP connection and sent no reply; another kind of server, such as an HTTP server, may be listening on that port", err)
	}
	return err
}

// Writable implements endpoint.QPEvents. This early it can only announce an arrival.
func (l *Link) Writable() {
	if l.racing && !l.dialled && l.mustDisconnect && l.QP.Arrived() {
		l.CMEvent(verbs.Event{Kind: verbs.EventEstablished})
	} else {
		l.noteArrival()
	}
}

// noteArrival covers for an EventEstablished that a message has overtaken.
func (l *Link) noteArrival() {
	early, ok := l.id.(verbs.EarlyReceiver)
	if ok && l.in(fsm.Accepting) {
		early.NoteEarlyReceive()
	}
}

// Failed implements endpoint.QPEvents.
func (l *Link) Failed(err error) {
	switch {
	case l.closed || l.abandoned:
	case l.in(fsm.Accepting) && !l.racing && errors.Is(err, cause.ErrProtocol):
		// The application learns of it only if the connection opens first.
		l.violation = err
		l.noteArrival()
	default:
		l.owner.Lost(err)
	}
}

// HandOver gives the established link to an endpoint, by one of its methods.
func (l *Link) HandOver(take func(*endpoint.QP, endpoint.Terms)) {
	l.opened = true
	caps := l.Limits.Device.Capabilities
	if l.dialled && l.Peer.Racing {
		// The listener waits for a frame.
		l.QP.Greet()
	}
	if l.dialled && caps.DiallerSendsFirst && (l.Peer.Racing || l.cfg.Raw != nil) {
		// siw overlooks what comes right behind its reply, until more comes.
		l.QP.WriteUntilHeard(l.cfg.HandshakeTimeout)
	}
	take(l.QP, endpoint.Terms{
		Dialled: l.dialled, Resumable: l.Resumable(), SharesMemory: l.SharesMemory(), Fetches: l.Fetches(),
		PeerFetches: l.Peer.Reads && l.ResponderDepth > 0 && caps.Windows, PeerHeartbeat: l.Peer.Heartbeat,
		Host: l.Host, Provider: l.Provider(), Route: l.Route,
	})
	if l.violation != nil {
		l.Failed(l.violation)
	}
}

// Stop ends sending, and whatever the link waits for.
func (l *Link) Stop() {
	if l.QP != nil {
		l.QP.Stop()
	}
}

// Disconnect ends the transport, once. On InfiniBand that is also the answer which a
// peer's disconnect waits for.
func (l *Link) Disconnect() error {
	if !l.mustDisconnect {
		return nil
	}
	l.mustDisconnect = false
	return l.id.Disconnect()
}

// Close destroys the queue pair and the ID of a link that has been stopped. It calls
// destroyed, perhaps at once, when the device has let go of everything, and the ops
// that are left fail with the result. Finish follows on a later turn.
func (l *Link) Close(destroyed func() error) {
	l.closing = true
	// If this fails the transport has gone already.
	_ = l.Disconnect()
	switch {
	case l.id == nil:
		_ = destroyed()
	case l.QP == nil || !l.QP.Created():
		l.network.engine.Hub().CloseID(l.id, func() { _ = destroyed() })
	default:
		l.QP.Destroy(destroyed)
	}
}

// Discard closes a link that its owner has no more use for, and then calls then.
func (l *Link) Discard(then func()) {
	on := l.network.loop
	l.Abandon()
	finish := func() {
		l.Finish()
		then()
	}
	// The caller may be in the middle of a completion.
	on.Post(func() {
		l.Close(func() error {
			on.Schedule(loop.Poll, func() { l.awaitFrames(finish) })
			return cause.ErrClosed
		})
	})
}

// awaitFrames runs finish once no endpoint holds a frame in the link's memory.
func (l *Link) awaitFrames(finish func()) {
	if l.opened {
		l.QP.ReleaseFrames(func() { l.network.loop.Schedule(loop.Poll, finish) })
	} else {
		finish()
	}
}

// Finish lets go of the memory of the messages that had arrived.
func (l *Link) Finish() {
	l.closed = true
	if l.QP != nil && l.QP.Created() {
		l.QP.Finish()
	}
}
