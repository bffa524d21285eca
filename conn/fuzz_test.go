//go:build linux

package conn_test

import (
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// separator cuts an input into frames or records.
var separator = []byte{0xFE, 0xED}

// newVictim returns a server that echoes, and one honest client of it.
func newVictim(f *testing.F, client, server conn.Config) *bed.Pair {
	server.MaxMessageSize, server.OnMessage = 1<<16, func(c *conn.Conn, m conn.Message) {
		defer m.Retain().Release()
		bed.Echo(c, m)
	}
	r := bed.Reactor(f, reactor.Config{SharedMemory: reactor.SharedMemoryOn})
	return bed.ConnectOn(f, bed.Reactor(f, reactor.Config{}), r, client, server)
}

// leave ends the rogue's connection, which the server must outlive without a panic, and
// with every buffer returned.
func (r *rogue) leave(t *testing.T, p *bed.Pair, accepted *conn.Conn) {
	_ = r.Close()
	bed.Receive(t, r.Done())
	if accepted.Info().Resumable {
		// It would wait for the rogue to come back.
		accepted.Abort()
	}
	err := bed.Receive(t, p.Server.Closed)
	if errors.Is(err, conn.ErrPanic) {
		t.Fatal(err)
	}
	if accepted.Info().Resumable {
		// A link that has broken is destroyed apart from its connection.
		bed.Until(t, "the link has gone", func() bool { return bed.Usage(t, p.Server.Reactor()).QPs == 1 })
	}
	u := bed.Usage(t, p.Server.Reactor())
	if u.QPs != 1 || u.Promised > u.Posted || u.Pool.InUse > 300 {
		t.Fatalf("the server is left with %+v", u)
	}
}

// FuzzFrames sends a live connection frames that are cut from the input.
func FuzzFrames(f *testing.F) {
	header := func(kind wire.Kind, spent uint32) wire.Header {
		return wire.Header{Kind: kind, Limit: rogueCredits, Spent: spent}
	}
	offer := append([]byte{1}, make([]byte, 32)...)
	for _, frames := range [][][]byte{
		{frame(header(wire.Packed, 1), wire.AppendRecord(wire.AppendRecord(nil, []byte("one")), nil)), frame(header(wire.Fin, 2), nil)},
		{frame(header(wire.First, 1), append(wire.AppendSize(nil, 5), "ab"...)), frame(header(wire.More, 2), []byte("cde"))},
		{frame(header(wire.Lend, 1), wire.AppendLend(nil, []byte("p"), []wire.Piece{{Addr: 1, Key: 2, Length: 3}}))},
		{frame(header(wire.Update, 7), nil), frame(wire.Header{Kind: wire.Packed, Flags: wire.Starved, Limit: 9, Spent: 8}, nil)},
		{frame(header(wire.Packed, 1), wire.AppendRecord(nil, nil)), frame(header(wire.Update, 1), wire.Trailer{Received: 1, Ended: true}.Append(nil))},
		{frame(header(wire.Update, 0), wire.Trailer{HasEcho: true}.Append(offer))},
	} {
		f.Add(bytes.Join(frames, separator), false, false)
		f.Add(bytes.Join(frames, separator), true, true)
	}
	p := newVictim(f, conn.Config{}, conn.Config{Resume: time.Hour})
	f.Fuzz(func(t *testing.T, input []byte, resumable, sharedMemory bool) {
		r := newRogueWith(t, p, wire.Terms{Resumable: resumable, SharedMemory: sharedMemory})
		accepted := bed.Receive(t, p.Server.Opened)
		if accepted.Info().Resumable != resumable {
			t.Fatalf("the connection is %+v", accepted.Info())
		}
		for _, frame := range bytes.SplitN(input, separator, 32) {
			_ = r.Send(frame)
		}
		r.leave(t, p, accepted)
	})
}

// rogueStream carries a rogue's TLS, with each write in one frame.
type rogueStream struct {
	net.Conn
	rogue  *rogue
	unread []byte
}

func (s *rogueStream) Write(b []byte) (int, error) {
	s.rogue.send(wire.More, b)
	return len(b), nil
}

func (s *rogueStream) Read(b []byte) (n int, err error) {
	for len(s.unread) == 0 && err == nil {
		select {
		case frame := <-s.rogue.Messages:
			err = new(wire.Header).Parse(frame)
			s.unread = frame[min(len(frame), wire.HeaderSize):]
		case <-s.rogue.Done():
			err = io.EOF
		}
	}
	n = copy(b, s.unread)
	s.unread = s.unread[n:]
	return n, err
}

// FuzzRecords completes a TLS handshake, and then sends records that are cut from the
// input: the first few encrypted, and the others as they are.
func FuzzRecords(f *testing.F) {
	record := func(kind wire.Kind, body []byte) []byte {
		return append(binary.BigEndian.AppendUint16([]byte{byte(kind)}, uint16(len(body))), body...)
	}
	const finAck = 0x80
	for _, records := range [][][]byte{
		{record(wire.Packed, wire.AppendRecord(nil, []byte("one"))), record(wire.Fin, nil), record(finAck, nil)},
		{record(wire.First, append(wire.AppendSize(nil, 5), "ab"...)), record(wire.More, []byte("cde"))},
		{record(wire.Lend, wire.AppendLend(nil, nil, []wire.Piece{{Addr: 1, Key: 2, Length: 3}})), {23, 3, 3, 0, 1, 0}},
	} {
		f.Add(bytes.Join(records, separator), uint8(1))
		f.Add(bytes.Join(records, separator), uint8(3))
	}
	client, server := bed.MutualTLS(f, testenv.Addr().String())
	client.ServerName, client.CurvePreferences = testenv.Addr().String(), []tls.CurveID{tls.X25519}
	p := newVictim(f, conn.Config{TLS: client}, conn.Config{TLS: server})
	f.Fuzz(func(t *testing.T, input []byte, encrypted uint8) {
		r := newRogueWith(t, p, wire.Terms{TLS: true})
		secured := tls.Client(&rogueStream{rogue: r}, client)
		bed.Must(t, secured.Handshake())
		accepted := bed.Receive(t, p.Server.Opened)
		for i, record := range bytes.SplitN(input, separator, 5) {
			if i < int(encrypted) {
				_, _ = secured.Write(record)
			} else {
				r.send(wire.More, record)
			}
		}
		r.leave(t, p, accepted)
	})
}
