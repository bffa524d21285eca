package main

import (
	"bytes"
	"errors"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// managed is a connection whose messages wait in a channel.
type managed struct {
	*conn.Conn
	*end
	messages   chan []byte
	peerClosed chan struct{}
}

// connect accepts or dials one connection.
func (e *end) connect(cfg conn.Config) *managed {
	m := &managed{end: e, messages: make(chan []byte, 1<<16), peerClosed: make(chan struct{})}
	opened := make(chan *conn.Conn, 1)
	cfg.OnOpen = func(c *conn.Conn) { opened <- c }
	cfg.OnMessage = func(_ *conn.Conn, message conn.Message) { m.messages <- bytes.Clone(message.Bytes()) }
	cfg.OnPeerClose = func(*conn.Conn) { close(m.peerClosed) }
	cfg.OnClose = func(*conn.Conn, error) { close(m.messages) }
	if e.isServer() {
		ln, err := conn.Listen(e.reactor, listenAddr, cfg)
		must(err)
		announce(ln.Addr())
	} else {
		_, err := conn.Dial(e.ctx, e.reactor, e.serverAddr, cfg)
		must(err)
	}
	m.Conn = <-opened
	return m
}

func (m *managed) receive() []byte {
	message, ok := <-m.messages
	if !ok {
		fail(failedCall, "the connection ended early: %v", m.Err())
	}
	return message
}

func (m *managed) sendSeries(sizes []int) {
	seed, _ := m.seeds()
	for i, size := range sizes {
		must(m.SendWait(m.ctx, payload(seed+i, size)))
	}
}

func (m *managed) receiveSeries(sizes []int) {
	_, seed := m.seeds()
	for i, size := range sizes {
		expectBytes(m.receive(), payload(seed+i, size))
	}
}

// exchange sends a series each way. The ends take turns, because an
// accepted connection stops delivering while its backlog is full.
func (m *managed) exchange(sizes ...int) {
	if m.isServer() {
		m.receiveSeries(sizes)
		m.sendSeries(sizes)
	} else {
		m.sendSeries(sizes)
		m.receiveSeries(sizes)
	}
}

// finish wants a clean close with no message left over.
func (m *managed) finish() {
	must(m.Close())
	<-m.Done()
	must(m.Err())
	extra, ok := <-m.messages
	expect(!ok, "an extra message of %d bytes", len(extra))
}

func handshake(e *end) {
	const limit = 5000
	hello, welcome := payload(1, 16), payload(2, 128)
	cfg, want := conn.Config{PrivateData: hello, MaxMessageSize: limit}, welcome
	if e.isServer() {
		want = hello
		cfg = conn.Config{OnRequest: func(r *conn.Request) {
			switch string(r.PrivateData()) {
			case "never":
				must(r.Reject("not you"))
			case "later":
				must(r.RejectForNow("not now"))
			default:
				must(r.Accept(welcome))
			}
		}}
	} else {
		for data, want := range map[string]*conn.RejectedError{"never": {Reason: "not you", Final: true}, "later": {Reason: "not now"}} {
			_, err := conn.Dial(e.ctx, e.reactor, e.serverAddr, conn.Config{PrivateData: []byte(data), NoRetry: true})
			got, ok := errors.AsType[*conn.RejectedError](err)
			expect(ok && got.Reason == want.Reason && got.Final == want.Final, "got %v, want %v", err, want)
		}
	}
	m := e.connect(cfg)
	expectBytes(m.Info().PeerData, want)
	expectError(m.Send(make([]byte, limit+1)), conn.ErrMessageSize)
	m.exchange(limit)
	m.finish()
}

// small sends each size in a frame of its own, up to and past what one holds.
func small(e *end) {
	m := e.connect(conn.Config{})
	for size := range 100 {
		m.exchange(size)
		m.exchange(4040 + size)
	}
	m.finish()
}

// packed sends bursts both ways at once, through a window that keeps filling.
func packed(e *end) {
	m := e.connect(conn.Config{MaxWindow: 8})
	sizes := make([]int, 20_000)
	for i := range sizes {
		sizes[i] = i * 7 % 200
	}
	m.sendSeries(sizes)
	m.receiveSeries(sizes)
	m.finish()
}

var largeSizes = []int{4097, 1, 64<<10 - 1, 64 << 10, 0, 1<<20 + 3, 100, 9<<20 + 1, 5}

func split(e *end) {
	m := e.connect(conn.Config{ReadThreshold: -1})
	m.exchange(largeSizes...)
	m.finish()
	expect(m.Stats().MessagesLent == 0, "messages were lent: %+v", m.Stats())
}

func lent(e *end) {
	m := e.connect(conn.Config{})
	// The frame header counts fetched messages in one byte, which this wraps.
	const count = 300
	m.exchange(slices.Concat(largeSizes, slices.Repeat([]int{64 << 10, 10}, count), []int{64 << 20})...)
	m.finish()
	stats := m.Stats()
	expect(stats.MessagesLent > count && stats.MessagesFetched > count, "too few messages were lent: %+v", stats)
}

// gathered sends a header and pieces of a region as one message of each size class.
func gathered(e *end) {
	m := e.connect(conn.Config{})
	ours, theirs := e.seeds()
	const header, pieces = 9, 3
	sizes := []int{10, 5000, 700_000}
	for _, size := range sizes {
		message := payload(ours, header+pieces*size)
		region := register(message, 0)
		op := conn.Op{Kind: conn.OpSend, Header: message[:header]}
		for i := range pieces {
			op.Local = append(op.Local, region.Slice(header+i*size, size))
		}
		must(m.Do(e.ctx, op))
		expectBytes(m.receive(), payload(theirs, len(message)))
	}
	m.finish()
}

// idle lives on heartbeats alone, which only the client asks for, for long enough
// that both ends hand their credits back. Delivery is paused meanwhile.
func idle(e *end) {
	cfg := conn.Config{HeartbeatTimeout: 3 * time.Second}
	if e.isServer() {
		cfg.HeartbeatTimeout = -1
	}
	m := e.connect(cfg)
	burst := slices.Repeat([]int{3000}, 500)
	m.exchange(burst...)
	m.Pause()
	time.Sleep(7 * time.Second)
	m.Resume()
	m.exchange(burst...)
	m.finish()
}

// halfClose answers after the peer has ended its direction.
func halfClose(e *end, first bool) {
	m := e.connect(conn.Config{})
	sizes := []int{10, 1 << 20, 20_000, 0}
	if first {
		m.sendSeries(sizes)
		must(m.Close())
		m.receiveSeries(sizes)
	} else {
		m.receiveSeries(sizes)
		<-m.peerClosed
		m.sendSeries(sizes)
	}
	m.finish()
}

func abort(e *end) {
	m := e.connect(conn.Config{})
	m.exchange(10)
	want := conn.ErrPeerDisconnected
	if !e.isServer() {
		m.Abort()
		want = conn.ErrAborted
	}
	<-m.Done()
	expectError(m.Err(), want)
}
