package secure

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

const (
	// alertTime is how long the peer has to read why the handshake failed.
	alertTime = time.Second
	// accepted is the listener's first record. In TLS 1.3 only that tells the dialler
	// that its certificate was good enough.
	accepted = 1

	tokenLabel = "EXPORTER-rdmareactor-resume"
)

// Prepare returns a copy of cfg that suits a Path. A record must fill its frame, and
// keying material must be exportable.
func Prepare(cfg *tls.Config) *tls.Config {
	cfg = cfg.Clone()
	cfg.MinVersion, cfg.DynamicRecordSizingDisabled, cfg.Renegotiation = max(cfg.MinVersion, tls.VersionTLS13), true, tls.RenegotiateNever
	choose := cfg.GetConfigForClient
	if choose != nil {
		cfg.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			chosen, err := choose(hello)
			if chosen != nil {
				chosen = Prepare(chosen)
			}
			return chosen, err
		}
	}
	return cfg
}

// handshake runs crypto/tls, which cannot return in the middle, on a goroutine of its
// own. A worker gives that one frame at a time, and waits until it wants the next.
type handshake struct {
	ctx    context.Context
	cancel context.CancelFunc
	input  chan []byte
	output chan progress
	// busy means that a worker is at it.
	busy bool

	state *tls.ConnectionState
	// failure is reported once the peer has had time for the alert.
	failure      error
	sinceFailure time.Duration
}

// progress is what came of one frame.
type progress struct {
	written []byte
	over    bool
	err     error
}

// State is nil until the handshake has succeeded.
func (p *Path) State() *tls.ConnectionState { return p.state }

// Err returns why TLS has failed at this end, if it has.
func (p *Path) Err() error { return p.failure }

// Token derives an epoch's token for resuming. It may be called anywhere.
func Token(state *tls.ConnectionState, epoch uint32) wire.Token {
	material, err := state.ExportKeyingMaterial(tokenLabel, binary.BigEndian.AppendUint32(nil, epoch), len(wire.Token{}))
	if err != nil {
		panic(err) // Prepare has ruled out every cause.
	}
	return wire.Token(material)
}

// Stop ends a handshake that is under way.
func (p *Path) Stop() {
	if p.cancel != nil {
		p.cancel()
	}
}

func (p *Path) advanceHandshake() {
	switch {
	case p.busy || p.state != nil || p.failure != nil:
	case p.ctx == nil:
		p.ctx, p.cancel = context.WithCancel(context.Background())
		p.input, p.output = make(chan []byte, 1), make(chan progress, 1)
		p.pipe.wait = p.awaitInput
		p.step(func() { go p.run() })
	case p.early.Len() > 0:
		f := p.early.Pop()
		// The frame's memory may be gone before the goroutine is.
		in := bytes.Clone(f.Body)
		p.spent = append(p.spent, f.Buffer)
		p.step(func() { p.input <- in })
	}
}

func (p *Path) step(start func()) {
	var got progress
	p.busy = true
	p.cfg.Loop.Offload(loop.LaneHandshake, func() {
		if p.ctx.Err() != nil {
			return
		}
		start()
		select {
		case got = <-p.output:
		case <-p.ctx.Done():
		}
	}, func() {
		p.busy = false
		if p.ctx.Err() == nil {
			p.noteProgress(got)
		}
	})
}

func (p *Path) noteProgress(got progress) {
	p.unsent = append(p.unsent, got.written...)
	p.events.Writable()
	if !got.over {
		return
	}
	p.cancel()
	if got.err == nil {
		p.state, p.pipe = new(p.conn.ConnectionState()), pipe{}
	} else {
		p.failure = tlsError(got.err)
		if len(got.written) == 0 {
			p.events.Failed(p.failure)
		}
	}
}

// run is the goroutine. It calls the application, through the tls.Config.
func (p *Path) run() {
	var err error
	defer func() {
		select {
		case p.output <- progress{p.pipe.takeOut(), true, err}:
		default: // Nobody has taken the last one, so nobody waits.
		}
	}()
	p.cfg.Loop.GuardOffLoop("a TLS callback", func() { err = p.exchange() }, func(failure error) { err = failure })
}

func (p *Path) exchange() error {
	handshakeErr := p.conn.HandshakeContext(p.ctx)
	if handshakeErr != nil {
		return handshakeErr
	}
	first := []byte{accepted, 0}
	if !p.cfg.Dialled {
		_, err := p.conn.Write(first[:1])
		return err
	}
	n, err := p.conn.Read(first)
	if err == nil && (n != 1 || first[0] != accepted) {
		err = errors.New("the listener did not confirm the handshake")
	}
	return err
}

func (p *Path) awaitInput() ([]byte, error) {
	p.output <- progress{written: p.pipe.takeOut()}
	select {
	case in := <-p.input:
		return in, nil
	case <-p.ctx.Done():
		return nil, net.ErrClosed
	}
}
