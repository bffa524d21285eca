//go:build linux && rdmavm

package valkey_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/valkey"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// serverBuffer is the smallest that Valkey can be set to offer.
const serverBuffer = 64 << 10

// serverEnd is the server's side of the transport, with Valkey's rules: 1,024 receives, no
// retry for a request that finds none, and one buffer that is offered again when it has
// been read. Its program is whoever holds the other end of a pipe.
type serverEnd struct {
	*conn.Conn
	program net.Conn
	inbox   *conn.Region
	offer   []byte
	// arrivals has the counts of the client's Writes, and offers the client's buffers.
	arrivals chan uint32
	offers   chan conn.Descriptor
}

type bed struct {
	dialer                 *valkey.Dialer
	clientSide, serverSide *reactor.Reactor
	ln                     *conn.Listener
	accepted               chan *serverEnd
}

func needImmediate(t *testing.T) {
	t.Helper()
	if testenv.OnSIW() {
		t.Skip("iWARP has no immediate data")
	}
}

func newBed(t *testing.T) *bed {
	t.Helper()
	needImmediate(t)
	b := &bed{clientSide: testbed.Reactor(t, reactor.Config{}), serverSide: testbed.Reactor(t, reactor.Config{}), accepted: make(chan *serverEnd, 1)}
	b.dialer = &valkey.Dialer{Reactor: b.clientSide, ReadBuffer: 100_000, WriteBuffer: 90_000}
	b.ln = testbed.Listen(t, b.serverSide, conn.Config{
		Raw: &conn.RawConfig{ReceiveSize: 32, ReceiveDepth: 1024}, RNRRetryCount: -1, ReadDepth: 1,
		OnOpen: func(c *conn.Conn) {
			s := &serverEnd{Conn: c, arrivals: make(chan uint32, serverBuffer), offers: make(chan conn.Descriptor, 1)}
			s.inbox, _ = conn.Register(make([]byte, serverBuffer), conn.RemoteWrite)
			c.SetValue(s)
			go s.serve(b.accepted)
		},
		OnMessage: func(c *conn.Conn, m conn.Message) { c.Value().(*serverEnd).received(t, m) },
		OnClose:   func(c *conn.Conn, _ error) { close(c.Value().(*serverEnd).arrivals) },
	})
	return b
}

func (b *bed) connect(t *testing.T) (net.Conn, *serverEnd) {
	t.Helper()
	c, err := b.dialer.DialContext(testbed.Context(t), "tcp", b.ln.Addr().String())
	testbed.Must(t, err)
	s := testbed.Receive(t, b.accepted)
	t.Cleanup(func() { _ = s.program.Close() })
	return c, s
}

func offerOf(addr uint64, length, key uint32) []byte {
	command := binary.BigEndian.AppendUint64(append([]byte{0, 3}, make([]byte, 14)...), addr)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(command, length), key)
}

func (s *serverEnd) received(t *testing.T, m conn.Message) {
	count, isData := m.Immediate()
	command := m.Bytes()
	switch {
	case isData:
		s.arrivals <- count
	case len(command) != 32 || command[0] != 0 || command[1] > 3:
		t.Errorf("the client sent %x", command)
	case command[1] == 0:
		_ = s.Send(command)
	case command[1] == 3:
		be := binary.BigEndian
		s.offers <- conn.Descriptor{Addr: be.Uint64(command[16:]), Length: uint64(be.Uint32(command[24:])), Key: be.Uint32(command[28:])}
	}
}

func (s *serverEnd) serve(accepted chan<- *serverEnd) {
	defer s.inbox.Close()
	d, err := s.Describe(context.Background(), s.inbox.All())
	if err != nil {
		return
	}
	var pipe net.Conn
	pipe, s.program = net.Pipe()
	defer pipe.Close()
	s.offer = offerOf(d.Addr, serverBuffer, d.Key)
	_ = s.Send(s.offer)
	go s.transmit(pipe)
	accepted <- s
	at := uint32(0)
	for count := range s.arrivals {
		_, _ = pipe.Write(s.inbox.Bytes()[at : at+count])
		at = (at + count) % serverBuffer
		if at == 0 {
			_ = s.Send(s.offer)
		}
	}
}

// transmit sends what the program writes, and disconnects when that closes.
func (s *serverEnd) transmit(pipe io.Reader) {
	defer s.Close()
	outbox, _ := conn.Register(make([]byte, 32<<10), 0)
	defer outbox.Close()
	var target conn.Descriptor
	for at := uint64(0); ; {
		n, err := pipe.Read(outbox.Bytes())
		for sent := 0; sent < n && err == nil; {
			if at == target.Length {
				select {
				case target = <-s.offers:
					at = 0
				case <-s.Done():
					return
				}
			}
			count := min(n-sent, int(target.Length-at))
			err = s.Do(context.Background(), conn.Op{
				Kind: conn.OpWrite, Local: []conn.Slice{outbox.Slice(sent, count)}, Remote: target, Offset: at,
				HasImmediate: true, Immediate: uint32(count),
			})
			sent, at = sent+count, at+uint64(count)
		}
		if err != nil {
			return
		}
	}
}
