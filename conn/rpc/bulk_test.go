//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// onEveryPath runs a test with keys where the device has windows, and on connections that have none.
func onEveryPath(t *testing.T, test func(t *testing.T, b *bed, keyed bool)) {
	clientTLS, serverTLS := testbed.MutualTLS(t, testenv.Addr().String())
	resuming := conn.Config{Resume: testenv.Patience}
	for name, ends := range map[string][2]conn.Config{"plain": {}, "TLS": {{TLS: clientTLS}, {TLS: serverTLS}}, "resuming": {resuming, resuming}} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, rpc.ServerConfig{Conn: ends[1]}, rpc.ClientConfig{Conn: ends[0]})
			test(t, b, name == "plain" && b.hasWindows(t))
		})
	}
}

func TestBulkDataGoesBothWays(t *testing.T) { onEveryPath(t, bulkGoesBothWays) }

// Such an adapter needs RemoteWrite of memory that a Read fills, so the pull goes by messages.
func TestBulkDataOnAnIWARPAdapter(t *testing.T) {
	t.Setenv("RDMAREACTOR_TEST_PROFILE", string(verbstest.IRDMA))
	bulkGoesBothWays(t, newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{}), false)
}

func bulkGoesBothWays(t *testing.T, b *bed, keyed bool) {
	const margin = 100
	size := testbed.Scale(3<<20, 300_000)
	source, sink, stage := register(t, testbed.Payload(1, margin+size), 0), b.sink(t, margin+size+margin), b.sink(t, size)
	for _, form := range forms {
		clear(sink.Bytes())
		clear(stage.Bytes())
		pending := form(testbed.Context(t), b.client, rpc.Call{Method: "hold", Source: source.Slice(margin, size), Buffer: sink.Slice(margin, size)})
		r := testbed.Receive(t, b.held)
		before := r.Conn().Stats()
		if r.SourceSize() != size || r.BufferSize() != size {
			t.Fatalf("the handler sees a source of %d bytes and a buffer of %d", r.SourceSize(), r.BufferSize())
		}
		expectError(t, r.Pull(1, stage.All()), conn.ErrMessageSize, "Source")
		expectError(t, r.Push(-1, stage.Slice(0, 1)), conn.ErrMessageSize, "Buffer")
		expectError(t, r.Pull(0, source.Slice(0, 1)), conn.ErrInvalid, "LocalWrite")
		testbed.Must(t, errors.Join(r.Pull(7, stage.Slice(7, size-7)), r.Pull(0, stage.Slice(0, 7)), r.Pull(size, stage.Slice(0, 0))))
		testbed.Must(t, errors.Join(r.Push(9, stage.Slice(9, 1), stage.Slice(10, size-10)), r.Push(0, stage.Slice(0, 9)), r.Reply([]byte("done"))))
		reply := expectReply(t, pending, []byte("done"))
		if reply.Written != size || !bytes.Equal(sink.Bytes(), slices.Concat(make([]byte, margin), source.Bytes()[margin:], make([]byte, margin))) {
			t.Fatalf("of %d bytes, %d are said to be written, or the wrong ones are", size, reply.Written)
		}
		after := r.Conn().Stats()
		if keyed && (after.BytesRead-before.BytesRead != uint64(size) || after.BytesWritten-before.BytesWritten != uint64(size)) {
			t.Errorf("not all of it went by RDMA: %+v", after)
		}
		expectError(t, r.Pull(0, stage.Slice(0, 1)), rpc.ErrAnswered)
	}
}

func TestLoopHandlerNeverWaitsForItsOwnLoop(t *testing.T) {
	stage, large := register(t, make([]byte, 8), conn.LocalWrite), testbed.Payload(1, testbed.Scale(3<<20, 300_000))
	results := make(chan error, 3)
	b := newBed(t, rpc.ServerConfig{Methods: map[string]rpc.Handler{"wait": rpc.OnLoop(func(r rpc.Request) {
		results <- r.Push(0, stage.All())
		results <- r.Pull(0, stage.All())
		results <- r.ReplyWait(large)
	})}}, rpc.ClientConfig{})
	memory := b.sink(t, 16)
	pending := doAside(testbed.Context(t), b.client, rpc.Call{Method: "wait", Source: memory.Slice(0, 8), Buffer: memory.Slice(8, 8)})
	expectError(t, testbed.Receive(t, results), conn.ErrInvalid, "Response.Write")
	expectError(t, testbed.Receive(t, results), conn.ErrInvalid, "PullFunc")
	testbed.Must(t, testbed.Receive(t, results))
	expectReply(t, pending, large)
}

func TestNoByteMovesAfterACancelledCallsMemoryIsFree(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	onEveryPath(t, func(t *testing.T, b *bed, _ bool) {
		size, random := testbed.Scale(1<<20, 200_000), rand.New(rand.NewPCG(1, 1))
		ones := register(t, bytes.Repeat([]byte{1}, size), 0)
		source, sink, stage := register(t, make([]byte, size), 0), b.sink(t, size), b.sink(t, size)
		link := works(t, b.client).Conn
		for range testbed.Scale(10, 4) {
			clear(source.Bytes())
			ctx, cancel := context.WithCancel(testbed.Context(t))
			pending := doAside(ctx, b.client, rpc.Call{Method: "hold", Source: source.All(), Buffer: sink.All()})
			r, stopped := testbed.Receive(t, b.held), make(chan error, 2)
			for _, move := range []func() error{func() error { return r.Push(0, ones.All()) }, func() error { return r.Pull(0, stage.All()) }} {
				go func() {
					err := move()
					for err == nil {
						err = move()
					}
					stopped <- err
				}()
			}
			for range random.IntN(5) {
				works(t, b.client)
			}
			cancel()
			err := testbed.Receive(t, pending).err
			expectFailure(t, err, context.Canceled, mayHaveRun)
			awaitFree(t, err)

			clear(sink.Bytes())
			copy(source.Bytes(), ones.Bytes())
			expectError(t, testbed.Receive(t, stopped), context.Canceled)
			expectError(t, testbed.Receive(t, stopped), context.Canceled)
			if works(t, b.client).Conn != link || slices.Contains(sink.Bytes(), 1) || slices.Contains(stage.Bytes(), 1) {
				t.Fatal("the connection was lost, or bytes moved after the memory was free")
			}
		}
	})
}

// More writers than a connection has windows send nothing until the handler asks.
func TestAThousandWritersWaitToBePulled(t *testing.T) {
	const size = 64 << 10
	writers := testbed.Scale(1100, 50)
	held := make(chan rpc.Request, writers)
	b := newBed(t, rpc.ServerConfig{Fallback: rpc.OnLoop(func(r rpc.Request) { held <- r })}, rpc.ClientConfig{})
	source, stage := register(t, testbed.Payload(1, size), 0), b.sink(t, size)
	var all []<-chan result
	for range writers {
		all = append(all, start(testbed.Context(t), b.client, rpc.Call{Method: "put", Source: source.All()}))
	}
	testbed.Until(t, "all have called", func() bool { return len(held) == writers })
	sent := works(t, b.client).Conn.Stats().BytesSent
	if sent > uint64(writers)*100 {
		t.Errorf("%d bytes were sent unasked", sent)
	}
	for range writers {
		r := <-held
		clear(stage.Bytes())
		testbed.Must(t, errors.Join(r.Pull(0, stage.All()), r.Reply(nil)))
		if !bytes.Equal(stage.Bytes(), source.Bytes()) {
			t.Fatal("the wrong bytes were pulled")
		}
	}
	for _, pending := range all {
		expectReply(t, pending, nil)
	}
}

func TestALostConnectionFreesTheMemoryAtBothEnds(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	onEveryPath(t, func(t *testing.T, b *bed, _ bool) {
		size := testbed.Scale(4<<20, 200_000)
		source, sink, stage := register(t, make([]byte, size), 0), b.sink(t, size), b.sink(t, 2*size)
		pending := start(testbed.Context(t), b.client, rpc.Call{Method: "hold", Source: source.All(), Buffer: sink.All()})
		r, done := testbed.Receive(t, b.held), make(chan error, 2)
		testbed.Must(t, r.PullFunc(0, stage.Slice(0, size), func(err error) { done <- err }))
		go func() { done <- r.Push(0, stage.Slice(size, size)) }()
		testbed.Must(t, b.server.Close())
		err := testbed.Receive(t, pending).err
		expectFailure(t, err, err, mayHaveRun)
		// Either may have finished first. The regions' cleanups show that nothing holds them.
		_, _ = testbed.Receive(t, done), testbed.Receive(t, done)
	})
}
