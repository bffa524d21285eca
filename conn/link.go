package conn

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/slots"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// What a link asks of its QP. The inline size covers a small call and its
// headers; more would cost locked memory in every slot.
const (
	sendDepth    = 128
	sendSegments = 4
	inlineSize   = 188
)

// explanationWait is how long a QP that has stopped working may go unexplained.
// The CM event that names the cause can follow the flushed completions.
const explanationWait = time.Second

// protocol is the part of a link in which managed and raw connections differ.
type protocol interface {
	// spec says what QP is needed, and prepare posts its receives.
	spec() device.Spec
	prepare(done func(error))
	// offer wraps the application's private data, and agree takes in the peer's.
	offer(data []byte) []byte
	agree(peer wire.Terms)
	// tick is called at least as often as tickPeriod says.
	tickPeriod() time.Duration
	tick()

	Received(buffer verbs.Segment, c *verbs.Completion)
	ReceivedOwn(tag uint32, c *verbs.Completion)
	deliver()
	retain(*Retained)

	// postUrgent goes before the backlog and postControl after it, knowing
	// whether it is empty. The others report whether they are finished.
	postUrgent()
	mayPostChunk() bool
	postChunk(chunk *bulk.Buffer) bool
	postMessage(*op) bool
	postControl(backlogEmpty bool)

	// drained reports whether a graceful close may disconnect, and endedCleanly
	// whether a disconnect now would lose nothing.
	drained() bool
	endedCleanly() bool
	// release returns all that the protocol holds, once the QP is gone.
	release()
}

// link is one attempt at a connection: an ID, its QP and what is in flight on it.
// It belongs to the loop. Others read only its terms, which are fixed once open.
type link struct {
	conn *Conn
	home *home
	protocol
	id   verbs.ID
	path verbs.Path
	qp   *device.QP
	work loop.Job

	// The terms.
	maxMessage, packRoom      int
	readDepth, responderDepth int
	device                    *verbs.DeviceInfo
	peerData                  []byte

	// cancelWait ends the lookup, retry or admission that the handshake awaits.
	cancelWait    func()
	resolveFailed func(error)
	resolveErr    error

	slots slots.Queue[held]
	// head has left the outbox and is not yet all posted.
	head        item
	registering bool
	registerErr error
	reads       int
	signalNext  bool
	// freed is backlog that the outbox has not been told of.
	freed int
	// spent is the chunk last posted, on its way to being the outbox's spare.
	spent       *bulk.Buffer
	keepsChunks bool
	apertures

	retained   int
	delivering bool
	// deliversFirst tells who got the first use of the backlog's latest room.
	deliversFirst bool
	ticking

	// shaken means that our half of the handshake has gone out.
	shaken, opened, sending, sendFailed bool
	// mustDisconnect means that the transport is, or was, connected.
	mustDisconnect bool
	// discarding drops what arrives, ending delivers it even when paused, and
	// gone means that the QP has been destroyed.
	discarding, ending, gone bool
}

func newLink(c *Conn) *link {
	l := &link{conn: c, home: c.home}
	if c.cfg.Raw != nil {
		l.protocol = &raw{link: l}
	} else {
		l.protocol = &managed{link: l}
	}
	l.work.Init(c.home.loop, loop.Flush, l.run)
	c.link = l
	return l
}

func (l *link) deviceName() string {
	if l.device == nil {
		return ""
	}
	return l.device.Name
}

func (l *link) stopWaiting() {
	if l.cancelWait != nil {
		l.cancelWait()
		l.cancelWait = nil
	}
}

// notePath reads what the ID has learnt.
func (l *link) notePath() {
	if l.path = l.id.Path(); l.device == nil && l.path.Device != nil {
		l.device = l.home.Hub().Describe(l.path.Device)
	}
}

// prepare gets the link its QP and receives, and then calls shake.
func (l *link) prepare(shake func() error) {
	c, state := l.conn, l.conn.current.State()
	proceed := func(err error) {
		if c.link != l || !c.current.In(state) {
			return
		}
		if err == nil {
			err = shake()
			l.shaken = err == nil
		}
		if err != nil {
			c.fail(err)
		}
	}
	spec := l.spec()
	if !c.current.In(state) {
		return
	}
	spec.Sizes.SendDepth, spec.Sizes.SendSegments, spec.Sizes.Inline = sendDepth, sendSegments, inlineSize
	l.cancelWait = l.home.Hub().Admit(l.id, spec, l, func(qp *device.QP, err error) {
		l.cancelWait = nil
		if err != nil {
			proceed(err)
			return
		}
		l.qp, l.slots = qp, slots.New[held](qp.Sizes().SendDepth)
		if c.current.In(state) {
			l.protocol.prepare(proceed)
		}
	}).Cancel
}

func (l *link) params(initiatorDepth, responderDepth int) verbs.ConnParams {
	cfg := l.conn.cfg
	l.readDepth = min(initiatorDepth, l.device.Limits.InitiatorDepth)
	l.responderDepth = min(responderDepth, l.device.Limits.ResponderResources)
	return verbs.ConnParams{
		InitiatorDepth: l.readDepth, ResponderResources: l.responderDepth,
		RetryCount: uint8(cfg.RetryCount), RNRRetryCount: uint8(cfg.RNRRetryCount),
	}
}

func (l *link) describe() Info {
	return Info{
		Local: l.path.Local, Remote: l.path.Remote, Device: l.device.Name, Port: l.path.Port,
		Transport: l.device.Transport, Capabilities: l.device.Capabilities, MTU: l.path.MTU,
		MaxMessageSize: l.maxMessage, ReadDepth: l.readDepth, PeerData: l.peerData,
	}
}

// Wake implements device.Endpoint.
func (l *link) Wake() { l.work.Schedule() }

// Failed implements device.Endpoint.
func (l *link) Failed(cause error) {
	c := l.conn
	switch {
	case c.link != l:
	case c.current.In(fsm.Disconnecting):
		// Both directions are acknowledged, so nothing can be lost any more.
		c.fail(nil)
	case !c.current.In(fsm.Flushing):
		c.fail(cause)
	case errors.Is(c.cause, ErrPeerDisconnected) || (c.cause == nil && errors.Is(cause, verbs.ErrAccess)):
		// The disconnect overtook its reason.
		c.cause = cause
	}
}

func (l *link) completionFailed(c *verbs.Completion) {
	if c.Status == verbs.StatusFlushed {
		l.broke(c.Err())
	} else {
		l.Failed(c.Err())
	}
}

// broke stops sending on a QP that shows only the symptom of a failure.
func (l *link) broke(symptom error) {
	if !l.sending {
		return
	}
	l.sending = false
	timer := l.home.loop.NewTimer(func() {
		l.Failed(fmt.Errorf("the queue pair stopped working: %w", symptom))
	})
	timer.Reset(explanationWait)
	l.cancelWait = timer.Stop
}
