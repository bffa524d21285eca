//go:build linux

package failure

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// wirePeer speaks iWARP and the managed protocol by hand, over a TCP socket, and
// so can do what no provider would.
type wirePeer struct {
	net.Conn
	t *testing.T
}

func dialWire(t *testing.T, victim *bed.Pair) wirePeer {
	t.Helper()
	if victim.Client.Info().Transport != verbs.IWARP {
		t.Skip("only iWARP can be spoken over a socket")
	}
	socket, err := net.Dial("tcp", victim.Listener.Addr().String())
	bed.Must(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	bed.Must(t, socket.SetDeadline(time.Now().Add(testenv.Patience)))
	return wirePeer{socket, t}
}

func (p wirePeer) say(parts ...[]byte) {
	p.t.Helper()
	_, err := p.Write(slices.Concat(parts...))
	bed.Must(p.t, err)
}

// hello offers frames of 4 KiB, messages of 1 MiB and 65,535 credits, and bears
// any silence.
var hello = append([]byte{'R', 'x', 1, 1, 0, 0, 0x0F, 0xFF, 0, 0x10, 0, 0, 0xFF, 0xFF, 0, 0}, make([]byte, 24)...)

const requestKey = "MPA ID Req Frame"

// establish uses MPA revision 1, and returns the listener's end.
func (p wirePeer) establish(victim *bed.Pair) *conn.Conn {
	p.t.Helper()
	p.say([]byte(requestKey), []byte{0, 1, 0, byte(len(hello))}, hello)
	return bed.Receive(p.t, victim.Server.Opened)
}

// frame sends a segment whose length needs no padding, with no CRC.
func (p wirePeer) frame(parts ...[]byte) {
	p.t.Helper()
	segment := slices.Concat(parts...)
	p.say(binary.BigEndian.AppendUint16(nil, uint16(len(segment))), segment, make([]byte, 4))
}

func (p wirePeer) isDropped() {
	p.t.Helper()
	_, err := io.Copy(io.Discard, p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		p.t.Fatal("the peer was never dropped")
	}
}

func TestUnrequestedReadResponseEndsOnlyItsConnection(t *testing.T) {
	testenv.CheckLeaks(t)
	p := connect(t, plainSide(t), plainSide(t), conn.Config{}, echo)
	peer := dialWire(t, p)
	exposed := make([]byte, 8)
	d := describe(t, peer.establish(p), exposed, conn.RemoteWrite)
	const lastTagged, readResponse = 0xC1, 0x42
	peer.frame([]byte{lastTagged, readResponse}, binary.BigEndian.AppendUint32(nil, d.Key), binary.BigEndian.AppendUint64(nil, d.Addr), []byte("intruder"))

	err := bed.Receive(t, p.Server.Closed)
	_, terminated := errors.AsType[*verbs.TerminateError](err)
	_, fatal := errors.AsType[*verbs.DeviceError](err)
	// siw closes the socket, and tells only the kernel's log why.
	silent := testenv.OnSIW() && errors.Is(err, conn.ErrPeerDisconnected)
	if !terminated && !fatal && !silent {
		t.Errorf("got %v", err)
	}
	if !bytes.Equal(exposed, make([]byte, 8)) {
		t.Errorf("the memory holds %q", exposed)
	}
	peer.isDropped()
	stillEchoes(t, p.Client)
	p.Finish(t)
}

func TestPeerThatGrantsCreditsAndNeverReadsIsHeldAndThenDropped(t *testing.T) {
	testenv.CheckLeaks(t)
	const backlog, size = 64 << 10, 4000
	p := connect(t, plainSide(t), plainSide(t), conn.Config{MaxWindow: 8}, conn.Config{
		OnMessage: bed.Echo, MaxBacklog: backlog, MaxWindow: 8, StallTimeout: brief(500), HeartbeatTimeout: -1,
	})
	peer := dialWire(t, p)
	victim := peer.establish(p)
	// An empty Write lets the listener's end begin.
	peer.frame([]byte{0xC1, 0x40}, make([]byte, 12))

	var err error
	bed.Until(t, "the peer is dropped", func() bool {
		for err = nil; err == nil; {
			err = victim.Send(make([]byte, size))
		}
		// The windows and control receives of two connections, and both send queues.
		held, u := victim.Stats().Backlog, bed.Usage(t, p.Server.Reactor())
		if held > backlog+2*size || u.Pool.InUse > 2*(8+2)+sendDepth+8 {
			t.Fatalf("the backlog is %d, and the pool %+v", held, u.Pool)
		}
		stillEchoes(t, p.Client)
		return !errors.Is(err, conn.ErrBacklogFull)
	})
	receiveErr := bed.Receive(t, p.Server.Closed)
	if !errors.Is(receiveErr, conn.ErrStalled) {
		t.Errorf("got %v", receiveErr)
	}
	p.Finish(t)
}

func TestPeersThatNeverFinishTheirHandshakesAreDropped(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	client, server := plainSide(t), plainSide(t)
	p := connect(t, client, server, conn.Config{}, conn.Config{OnMessage: bed.Echo, HandshakeTimeout: brief(500), HeartbeatTimeout: brief(1000)})
	beginnings := [][]byte{nil, []byte(requestKey[:7]), slices.Concat([]byte(requestKey), []byte{0, 1, 0, byte(len(hello))}, hello[:9])}
	// This one promises a Write as ready-to-receive. On siw that crashes the
	// kernel whichever end closes, as docs/security.md warns.
	if !testenv.OnSIW() {
		beginnings = append(beginnings, slices.Concat([]byte(requestKey), []byte{0x10, 2, 0, byte(4 + len(hello)), 0x80, 1, 0x80, 1}, hello))
	}
	var peers []wirePeer
	for _, said := range beginnings {
		peers = append(peers, dialWire(t, p))
		peers[len(peers)-1].say(said)
	}
	stillEchoes(t, p.Client, dial(t, client, p.Listener.Addr().String(), conn.Config{NoRetry: true}))
	for _, peer := range peers {
		peer.isDropped()
	}
	stillEchoes(t, p.Client)
	bed.Must(t, p.Listener.Shutdown(bed.Context(t)))
	server.idle(t, 0)
}
