package conn

import (
	"bytes"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/credit"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// A connection starts with firstWindow while few buffers are committed, and
	// with the minimum among many, most of which will be idle.
	firstWindow     = 8
	fewBuffers      = 256
	windowGrowth    = 4
	busyFrames      = 8
	handBackAfter   = 5 * time.Second
	ticksPerSilence = 15
	beatsPerSilence = 3
)

// managed is the protocol of docs/protocol.md.
type managed struct {
	link *link
	flow credit.Flow
	// lendsToPeer means that large messages may go by Read.
	lendsToPeer bool
	heartbeat   time.Duration

	// Sending. starved means waiting for credit now, and wasStarved that the peer
	// has not been told; mustTell means that the header has other news.
	starved, wasStarved, mustTell bool
	blocked, peerBlocked          bool
	finSent, finAcked             bool
	lends                         fifo.Queue[*op]
	lendsAcked                    uint8

	inbox

	// Ticks since we last heard from the peer, sent anything, and sent data; and
	// since both sides became blocked.
	silent, quiet, idle, deadlocked int
	// frames counts the data frames that have arrived in this tick.
	frames int
}

func (p *managed) spec() device.Spec {
	cfg := p.link.conn.cfg
	return device.Spec{
		Sizes:   verbs.QPSizes{ReceiveDepth: cfg.MaxWindow + credit.Control, ReceiveSegments: 1},
		Shared:  !cfg.PrivateQueue,
		Buffers: credit.MinWindow + credit.Control,
		Refused: p.receivesRefused,
	}
}

func (p *managed) receivesRefused(err error) {
	if p.link.opened {
		p.link.broke(err)
	} else {
		p.link.Failed(err)
	}
}

func (p *managed) prepare(done func(error)) {
	l := p.link
	if l.qp.Committed() < credit.MinWindow+credit.Control {
		done(fmt.Errorf("the receive queues of %s are too short: %w", l.device.Name, verbs.ErrQueueFull))
		return
	}
	if l.qp.Device().Committed() < fewBuffers {
		l.qp.Grow(min(firstWindow, l.conn.cfg.MaxWindow) - credit.MinWindow)
	}
	p.flow = credit.New(l.qp.Committed() - credit.Control)
	l.qp.Promise(p.flow.Promised())
	// Spreading the heartbeats keeps thousands of them out of one tick.
	p.quiet = l.home.loop.Random().IntN(ticksPerSilence / beatsPerSilence)
	done(nil)
}

func (p *managed) bufferSize() int { return p.link.home.Config().Devices.Pool.BufferSize }

func (p *managed) largestAccepted() int {
	return min(p.link.conn.cfg.MaxMessageSize, p.link.home.Config().MaxReassembly)
}

// fetches reports whether we Read what a peer lends. Hardware iWARP adapters need
// a remotely writable sink for that, which reassembly memory is not.
func (p *managed) fetches() bool {
	l := p.link
	return l.readDepth > 0 && (l.device.Transport != verbs.IWARP || l.device.Capabilities.Windows)
}

func (p *managed) offer(data []byte) []byte {
	c := p.link.conn
	terms := wire.Terms{
		Version: wire.Version, Reads: p.fetches(), FrameSize: p.bufferSize(), MaxMessage: p.largestAccepted(),
		Credits: p.flow.Outstanding(), Heartbeat: c.cfg.HeartbeatTimeout, Data: data,
	}
	if c.dialer == nil {
		return terms.Welcome()
	}
	terms.Trace = c.trace.Context()
	return terms.Hello()
}

func (p *managed) agree(peer wire.Terms) {
	l, cfg := p.link, p.link.conn.cfg
	l.maxMessage = min(p.largestAccepted(), peer.MaxMessage)
	l.packRoom = min(p.bufferSize(), peer.FrameSize) - wire.HeaderSize
	l.peerData = bytes.Clone(peer.Data)
	p.lendsToPeer = peer.Reads && cfg.ReadThreshold > 0 && l.responderDepth > 0 && l.device.Capabilities.Windows
	p.heartbeat = cfg.heartbeatWith(peer)
	p.flow.Start(peer.Credits)
}

func (p *managed) tickPeriod() time.Duration {
	if p.heartbeat == 0 {
		return slowestTick
	}
	return min(slowestTick, p.heartbeat/ticksPerSilence)
}

func (p *managed) tick() {
	l, cfg := p.link, p.link.conn.cfg
	p.silent, p.quiet, p.idle, p.frames = p.silent+1, p.quiet+1, p.idle+1, 0
	if cfg.HeartbeatTimeout > 0 && l.lasted(p.silent+1, cfg.HeartbeatTimeout) {
		l.conn.fire(fsm.Timeout, fmt.Errorf("%w: nothing heard for %v", ErrPeerSilent, cfg.HeartbeatTimeout))
		return
	}
	if p.heartbeat > 0 && l.lasted(p.quiet, p.heartbeat/beatsPerSilence) {
		p.tell()
	}
	if l.lasted(p.idle, handBackAfter) && p.flow.HandBack() {
		p.tell()
		p.trim()
	}
	p.watchDeadlock()
	p.watchAssemblies()
}

// tell has the header sent even if no data is.
func (p *managed) tell() {
	p.mustTell = true
	p.link.work.Schedule()
}

// trim gives up the queues that a burst grew.
func (p *managed) trim() {
	c := p.link.conn
	p.link.slots.Trim()
	p.arrived.Trim()
	p.ready.Trim()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.items.Trim()
}

// watchDeadlock ends a connection on which each side has paused and waits for the
// other. A peer that is merely slow is never dropped.
func (p *managed) watchDeadlock() {
	l := p.link
	blocked := p.idle > 1 && l.conn.holds.Load() != 0 && (p.starved || p.lends.Len() > 0)
	if blocked != p.blocked {
		p.blocked = blocked
		p.tell()
	}
	if !blocked || !p.peerBlocked {
		p.deadlocked = 0
	} else if p.deadlocked++; l.lasted(p.deadlocked, l.conn.cfg.StallTimeout) {
		l.stalled("both sides have been paused with a backlog")
	}
}

func (p *managed) endedCleanly() bool { return p.finAcked && p.peerFinished }

func (p *managed) drained() bool { return p.endedCleanly() && !p.mustTell && p.link.lending == 0 }
