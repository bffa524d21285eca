//go:build linux

package failure

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// sendDepth is what a connection asks of its send queue, and reservedSlots the
// part of that which data leaves alone.
const sendDepth, reservedSlots = 128, 2

// sendQueues counts slots as the strictest devices do: a request keeps its own
// until its completion, or a later one, has been polled.
type sendQueues struct {
	mu    sync.Mutex
	taken map[uint32][]uint64
	owner map[uint32]verbs.QP
}

func watchSendQueues(t *testing.T, script *faulttest.Script) *sendQueues {
	q := &sendQueues{taken: map[uint32][]uint64{}, owner: map[uint32]verbs.QP{}}
	script.Posted = func(qp verbs.QP, requests []verbs.SendRequest) {
		q.mu.Lock()
		defer q.mu.Unlock()
		number := qp.Number()
		if q.owner[number] != qp {
			q.owner[number], q.taken[number] = qp, nil
		}
		for _, r := range requests {
			q.taken[number] = append(q.taken[number], r.ID)
		}
		n := len(q.taken[number])
		if n > sendDepth {
			t.Errorf("a send queue of %d was given %d requests", sendDepth, n)
		}
	}
	script.Polled = func(c verbs.Completion) {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.taken[c.QP] = q.taken[c.QP][slices.Index(q.taken[c.QP], c.ID)+1:]
	}
	return q
}

// holding counts the queues that have at least so many slots taken.
func (q *sendQueues) holding(slots int) (queues int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, taken := range q.taken {
		if len(taken) >= slots {
			queues++
		}
	}
	return queues
}

func holdCompletions(of verbs.Opcode) faulttest.Script {
	return faulttest.Script{Completion: func(_ *faulttest.Stack, c *verbs.Completion) faulttest.Action {
		if c.Status == verbs.StatusOK && c.Op == of {
			return faulttest.Hold
		}
		return faulttest.Pass
	}}
}

// talker sends numbered messages whenever it can, and checks those that it gets.
type talker struct {
	sent     int
	received atomic.Int32
	stopped  atomic.Bool
}

func (k *talker) config(t *testing.T) conn.Config {
	const size = 2500 // A frame takes only one.
	talk := func(c *conn.Conn) {
		for !k.stopped.Load() && c.Send(bed.Payload(k.sent, size)) == nil {
			k.sent++
		}
	}
	return conn.Config{MaxBacklog: 8 * size, MaxWindow: 8, OnOpen: talk, OnWritable: talk, OnMessage: func(_ *conn.Conn, m conn.Message) {
		n := int(k.received.Add(1)) - 1
		if !bytes.Equal(m.Bytes(), bed.Payload(n, size)) {
			t.Errorf("message %d is not the one that was sent", n)
		}
	}}
}

func TestWithheldCompletionsNeverOverfillTheSendQueue(t *testing.T) {
	script := holdCompletions(verbs.OpSend)
	queues := watchSendQueues(t, &script)
	client, server := newSide(t, script), plainSide(t)
	var ours, theirs talker
	ln := bed.Listen(t, server.Reactor, theirs.config(t))
	end := dial(t, client, ln.Addr().String(), ours.config(t))
	for range bed.Scale(10, 2) {
		// Data stops short of the end, and the peer's need of credits takes the rest.
		bed.Until(t, "control frames have filled the queue", func() bool { return queues.holding(sendDepth) == 1 })
		client.do(t, (*faulttest.Stack).ReleaseCompletions)
		received := theirs.received.Load()
		bed.Until(t, "sending has resumed", func() bool { return theirs.received.Load() > received })
	}
	ours.stopped.Store(true)
	theirs.stopped.Store(true)
	script.Completion = nil
	client.faults.SetScript(script)
	client.do(t, (*faulttest.Stack).ReleaseCompletions)
	bed.Must(t, end.Close())
	bed.Must(t, bed.Receive(t, end.Closed))
	s := end.Stats()
	if s.MessagesSent != uint64(theirs.received.Load()) {
		t.Errorf("%d of %d messages arrived", theirs.received.Load(), s.MessagesSent)
	}
}

// smallCQs leaves each CQ room for six connections, for good.
func smallCQs(info *verbs.DeviceInfo) {
	info.Limits.CQDepth = 1024
	shareReceives(info)
}

func TestAbortsWithFullSendQueuesHarmNoNewcomer(t *testing.T) {
	testenv.CheckLeaks(t)
	const crowd, writes = 5, sendDepth + 20
	script := holdCompletions(verbs.OpWrite)
	script.Describe, script.ReuseNumbers = smallCQs, true
	queues := watchSendQueues(t, &script)
	client, server := plainSide(t), newSide(t, script)
	anchor := connect(t, client, server, conn.Config{}, echo)
	sink := describe(t, anchor.Client.Conn, make([]byte, 8), conn.RemoteWrite)
	source := []conn.Slice{register(t, make([]byte, 8), 0).All()}

	var finished atomic.Int32
	admit := func() *conn.Conn {
		dial(t, client, anchor.Listener.Addr().String(), conn.Config{})
		c := bed.Receive(t, anchor.Server.Opened)
		// Its own completions are withheld, so any that comes early is another's.
		write := conn.Op{Kind: conn.OpWrite, Local: source, Remote: sink, Done: func(err error) {
			finished.Add(1)
			if c.Value() == nil {
				t.Errorf("a Write whose completion was withheld ended with %v", err)
			}
		}}
		bed.Must(t, c.Post(slices.Repeat([]conn.Op{write}, writes)...))
		return c
	}
	var open []*conn.Conn
	abortOldest := func() {
		open[0].SetValue("aborted")
		open[0].Abort()
		open = open[1:]
	}
	total := bed.Scale(100, 12)
	for range total {
		open = append(open, admit())
		if len(open) == crowd {
			bed.Until(t, "the send queues are full", func() bool { return queues.holding(sendDepth-reservedSlots) >= crowd })
			abortOldest()
		}
	}
	stillEchoes(t, anchor.Client)
	for len(open) > 0 {
		abortOldest()
	}
	for range total {
		err := bed.Receive(t, anchor.Server.Closed)
		if !errors.Is(err, conn.ErrAborted) {
			t.Fatalf("a connection ended with %v", err)
		}
	}
	n := int(finished.Load())
	if n != total*writes {
		t.Errorf("%d Writes ended %d times", total*writes, n)
	}
	anchor.Finish(t)
}

// startsLate runs the side's next Read against a peer whose loop stands still,
// and withholds its completion, until finish is called.
func startsLate(t *testing.T, reader, peer side) (started <-chan struct{}, finish func()) {
	standing, gate := make(chan struct{}), make(chan struct{})
	stand := sync.OnceFunc(func() {
		_ = peer.Post(func() {
			close(standing)
			<-gate
		})
		<-standing
	})
	script := holdCompletions(verbs.OpRead)
	script.Posted = func(_ verbs.QP, requests []verbs.SendRequest) {
		if slices.ContainsFunc(requests, func(r verbs.SendRequest) bool { return r.Op == verbs.OpRead }) {
			stand()
			reader.faults.SetScript(holdCompletions(verbs.OpRead))
		}
	}
	reader.faults.SetScript(script)
	finish = sync.OnceFunc(func() {
		reader.faults.SetScript(faulttest.Script{})
		reader.faults.Post((*faulttest.Stack).ReleaseCompletions)
		close(gate)
	})
	t.Cleanup(finish)
	return standing, finish
}

// fillBuffers has a side take buffers of every kind, and keep them. The function
// that it returns checks their bytes.
func fillBuffers(t *testing.T, s side, size int) (check func()) {
	sizes := []int{3000, 3000, size, size, size}
	kept := make(chan *conn.Retained, len(sizes))
	p := connect(t, s, plainSide(t), conn.Config{OnMessage: func(_ *conn.Conn, m conn.Message) { kept <- m.Retain() }}, conn.Config{ReadThreshold: -1})
	runtime.GC()
	var messages []*conn.Retained
	for n, size := range sizes {
		bed.Must(t, p.Server.Send(bed.Payload(n, size)))
		messages = append(messages, bed.Receive(t, kept))
	}
	return func() {
		for n, m := range messages {
			if !bytes.Equal(m.Bytes(), bed.Payload(n, sizes[n])) {
				t.Errorf("message %d was overwritten", n)
			}
			m.Release()
		}
	}
}

func TestCancelledReadKeepsItsMemoryUntilTheDeviceIsDone(t *testing.T) {
	const size = 100_000
	client, server := plainSide(t), plainSide(t)
	p := connect(t, client, server, conn.Config{}, echo)
	late := bed.Payload(99, size)
	from, sink := describe(t, p.Server.Conn, late, conn.RemoteRead), register(t, make([]byte, size), conn.LocalWrite)
	started, finish := startsLate(t, client, server)

	ctx, cancel := context.WithCancel(bed.Context(t))
	go func() {
		<-started
		cancel()
	}()
	inFlight, ok := errors.AsType[*conn.InFlightError](p.Client.Read(ctx, from, 0, sink.All()))
	if !ok || !errors.Is(inFlight, context.Canceled) {
		t.Fatalf("got %v", inFlight)
	}
	bed.Must(t, sink.Close())
	check := fillBuffers(t, client, size)
	if closed(inFlight.Done) || closed(sink.Done()) {
		t.Error("the memory was given back while the device had it")
	}
	finish()
	bed.Receive(t, inFlight.Done)
	bed.Receive(t, sink.Done())
	if !bytes.Equal(sink.Bytes(), late) {
		t.Error("the late data is not where it was meant to go")
	}
	check()
	stillEchoes(t, p.Client)
}

func TestAbortedFetchLandsInNoLaterMessage(t *testing.T) {
	const size = 100_000
	client, server := plainSide(t), plainSide(t)
	p := connect(t, client, server, conn.Config{}, conn.Config{})
	if !p.Server.Info().Capabilities.Windows {
		t.Skip("without windows no message is fetched")
	}
	started, finish := startsLate(t, client, server)
	bed.Must(t, p.Server.Send(bed.Payload(99, size)))
	bed.Receive(t, started)
	p.Client.Abort()
	bed.Receive(t, p.Client.Done())
	check := fillBuffers(t, client, size)
	finish()
	bed.Receive(t, p.Server.Done())
	check()
}
