//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// register fails the test if anything still holds the memory at its end.
func register(t testing.TB, mem []byte, access conn.Access) *conn.Region {
	t.Helper()
	region, err := conn.Register(mem, access)
	testbed.Must(t, err)
	t.Cleanup(func() {
		_ = region.Close()
		testbed.Receive(t, region.Done())
	})
	return region
}

func (b *bed) hasWindows(t testing.TB) bool {
	return works(t, b.client).Conn.Info().Capabilities.Windows
}

func (*bed) sink(t testing.TB, size int) *conn.Region {
	t.Helper()
	return register(t, make([]byte, size), conn.LocalWrite)
}

func expectInFlight(t testing.TB, err error) *conn.InFlightError {
	t.Helper()
	inFlight, ok := errors.AsType[*conn.InFlightError](err)
	if !ok {
		t.Fatalf("got %v; want an InFlightError", err)
	}
	return inFlight
}

// respond answers from the test's goroutine, and waits until the memory is free.
func respond(t *testing.T, r rpc.Request, response rpc.Response) error {
	t.Helper()
	done := make(chan error, 1)
	response.Done = func(err error) { done <- err }
	err := r.Respond(response)
	if err != nil {
		return err
	}
	return testbed.Receive(t, done)
}

func TestLateReplyWithRegisteredMemory(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	for _, size := range []int{0, 10, 5000, 100_000} {
		source := register(t, testbed.Payload(size, size+7), 0)
		want := slices.Concat([]byte("head"), source.Bytes()[7:], source.Bytes()[:7])
		pending := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
		r := testbed.Receive(t, b.held)
		works(t, b.client)
		testbed.Must(t, respond(t, r, rpc.Response{Body: []byte("head"), Memory: []conn.Slice{source.Slice(7, size), source.Slice(0, 7)}}))
		clear(source.Bytes())
		expectReply(t, pending, want)
	}
}

func TestHandlerWritesIntoTheCallsBuffer(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	const margin, room = 100, 100_000
	source, sink := register(t, testbed.Payload(1, room), 0), b.sink(t, margin+room+margin)
	for _, form := range forms {
		for _, size := range []int{0, 1, room} {
			clear(sink.Bytes())
			pending := form(testbed.Context(t), b.client, rpc.Call{Method: "hold", Buffer: sink.Slice(margin, room)})
			r := testbed.Receive(t, b.held)
			if r.BufferSize() != room {
				t.Fatalf("the handler sees a buffer of %d bytes", r.BufferSize())
			}
			halves := []conn.Slice{source.Slice(0, size/2), source.Slice(size/2, size-size/2)}
			testbed.Must(t, respond(t, r, rpc.Response{Body: []byte("done"), Write: halves}))
			want := slices.Concat(make([]byte, margin), source.Bytes()[:size], make([]byte, room-size+margin))
			reply := expectReply(t, pending, []byte("done"))
			if reply.Written != size || !bytes.Equal(sink.Bytes(), want) {
				t.Fatalf("of %d bytes, %d are said to be written, or the wrong ones are", size, reply.Written)
			}
			received := reply.Conn.Stats().BytesReceived
			if received >= room && b.hasWindows(t) {
				t.Fatalf("%d bytes came in messages", received)
			}
		}
	}
}

func TestBufferIsClosedAfterItsCall(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	mock, c := b.mockServer(t, rpc.ClientConfig{})
	testbed.Must(t, mock.Send(unhex(t, ready)))
	sink := register(t, make([]byte, 8), conn.LocalWrite)
	pending := start(testbed.Context(t), c, rpc.Call{Method: "hold", Buffer: sink.All(), WaitForReady: true})
	var call wire.Call
	h, message, _, _ := wire.Parse(testbed.Receive(t, mock.Messages))
	_, _, err := call.Parse(h.Flags, message)
	testbed.Must(t, errors.Join(err, mock.Send(frame(wire.KindReply, h.ID, nil))))
	expectReply(t, pending, nil)
	if !b.hasWindows(t) {
		if call.Buffer != (wire.Memory{Descriptor: conn.Descriptor{Length: 8}}) {
			t.Fatalf("without a window, the server was told %+v", call.Buffer)
		}
		return
	}

	late := register(t, []byte("too late"), 0)
	testbed.Must(t, mock.Post(conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{late.All()}, Remote: call.Buffer.Descriptor}))
	receiveErr := testbed.Receive(t, mock.Closed)
	if !errors.Is(receiveErr, verbs.ErrAccess) || !bytes.Equal(sink.Bytes(), make([]byte, 8)) {
		t.Fatalf("a late Write left %q, and %v; want %v", sink.Bytes(), receiveErr, verbs.ErrAccess)
	}
}

func TestCancelledCallGetsItsBufferBack(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	source, sink, before := register(t, []byte("late"), 0), b.sink(t, 4), works(t, b.client).Conn
	for _, form := range forms {
		ctx, cancel := context.WithCancel(context.Background())
		pending := form(ctx, b.client, rpc.Call{Method: "hold", Buffer: sink.All()})
		r := testbed.Receive(t, b.held)
		cancel()
		err := testbed.Receive(t, pending).err
		expectFailure(t, err, context.Canceled, mayHaveRun)
		awaitFree(t, err)
		works(t, b.client)
		expectError(t, respond(t, r, rpc.Response{Write: []conn.Slice{source.All()}}), context.Canceled, "no longer waits")
		if works(t, b.client).Conn != before || !bytes.Equal(sink.Bytes(), make([]byte, 4)) {
			t.Fatalf("the connection was lost, or the buffer has %q", sink.Bytes())
		}
	}
}

func TestBadMemoryFailsItsCallAlone(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	source, released, sink := register(t, make([]byte, 11), 0), register(t, make([]byte, 1), 0), b.sink(t, 10)
	testbed.Must(t, released.Close())
	before := works(t, b.client).Conn
	for why, response := range map[string]rpc.Response{
		"Buffer has 10":      {Write: []conn.Slice{source.All()}},
		"outside a region":   {Memory: []conn.Slice{source.Slice(5, 10)}},
		"come from a Region": {Memory: []conn.Slice{{}}},
		"released":           {Write: []conn.Slice{source.Slice(0, 1)}, Memory: []conn.Slice{released.All()}},
	} {
		pending := start(testbed.Context(t), b.client, rpc.Call{Method: "hold", Buffer: sink.All()})
		respondErr := respond(t, testbed.Receive(t, b.held), response)
		if !errors.Is(respondErr, conn.ErrInvalid) && !errors.Is(respondErr, conn.ErrMessageSize) {
			t.Fatalf("%s: the handler got %v", why, respondErr)
		}
		err := testbed.Receive(t, pending).err
		expectFailure(t, err, err, mayHaveRun, why)
	}
	for why, buffer := range map[string]conn.Slice{"outside a region": sink.Slice(5, 10), "register": source.All()} {
		_, err := b.client.Do(testbed.Context(t), rpc.Call{Method: "echo", Buffer: buffer})
		expectFailure(t, err, conn.ErrInvalid, didNotRun, why)
	}
	if works(t, b.client).Conn != before {
		t.Fatal("the connection was lost")
	}
}

func TestRepliesFromAMappedFileAreNotCopied(t *testing.T) {
	const size, replies = 1 << 20, 3
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	content := testbed.Payload(1, replies*size)
	file := register(t, mapReadOnly(t, content), 0)
	for i := range replies {
		pending := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
		r := testbed.Receive(t, b.held)
		before := r.Conn().Stats()
		testbed.Must(t, respond(t, r, rpc.Response{Memory: []conn.Slice{file.Slice(i*size, size)}}))
		expectReply(t, pending, content[i*size:][:size])
		after := r.Conn().Stats()
		sent, copied := after.BytesSent-before.BytesSent, after.BytesCopied-before.BytesCopied
		t.Logf("sent %d bytes and copied %d; %d messages lent so far", sent, copied, after.MessagesLent)
		if sent-copied != size || copied > size/16 || testbed.Usage(t, b.serverSide).Regions != 1 {
			t.Fatalf("want only headers copied, and the file alone registered: %+v", testbed.Usage(t, b.serverSide))
		}
	}

	// The counter does count a reply that is copied.
	pending := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
	r := testbed.Receive(t, b.held)
	testbed.Must(t, r.Reply(file.Bytes()[:size]))
	expectReply(t, pending, content[:size])
	if r.Conn().Stats().BytesCopied < size {
		t.Fatalf("after Reply: %+v", r.Conn().Stats())
	}
}

func mapReadOnly(t *testing.T, content []byte) []byte {
	path := filepath.Join(t.TempDir(), "file")
	testbed.Must(t, os.WriteFile(path, content, 0o400))
	f, err := os.Open(path)
	testbed.Must(t, err)
	defer f.Close()
	mem, err := syscall.Mmap(int(f.Fd()), 0, len(content), syscall.PROT_READ, syscall.MAP_SHARED)
	testbed.Must(t, err)
	t.Cleanup(func() { _ = syscall.Munmap(mem) })
	return mem
}

// awaitFree waits until the memory of a call that has failed is the caller's again.
func awaitFree(t testing.TB, err error) {
	t.Helper()
	inFlight, ok := errors.AsType[*conn.InFlightError](err)
	if ok {
		testbed.Receive(t, inFlight.Done)
	}
}

func TestAResponseOutlivesTheCloseOfItsRegion(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	const size = 1 << 20
	source, sink := register(t, testbed.Payload(1, size), 0), b.sink(t, size)
	pending := start(testbed.Context(t), b.client, rpc.Call{Method: "hold", Buffer: sink.All()})
	testbed.Must(t, testbed.Receive(t, b.held).Respond(rpc.Response{Memory: []conn.Slice{source.All()}, Write: []conn.Slice{source.All()}}))
	testbed.Must(t, source.Close())
	reply := expectReply(t, pending, source.Bytes())
	if !bytes.Equal(sink.Bytes()[:reply.Written], source.Bytes()) {
		t.Errorf("%d bytes were written, or the wrong ones", reply.Written)
	}
}
