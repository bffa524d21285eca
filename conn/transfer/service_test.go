//go:build linux && !rdmavm

package transfer_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func TestListing(t *testing.T) {
	b := newBed(t, setup{proxied: true})
	second := b.publish("a/2", make([]byte, 2), transfer.RegionConfig{})
	first := b.publish("a/1", make([]byte, 1), transfer.RegionConfig{Allow: func(transfer.Peer) conn.Access { return conn.RemoteRead }})
	b.publish("a/secret", nil, transfer.RegionConfig{Allow: func(transfer.Peer) conn.Access { return 0 }})
	b.publish("b", nil, transfer.RegionConfig{})
	// The first link fails with the request.
	b.proxies[0].freeze()
	go func() {
		for b.proxies[0].holds() == 0 {
			time.Sleep(time.Millisecond)
		}
		b.proxies[0].reset()
	}()
	got, err := b.client.List(testbed.Context(t), "a/")
	testbed.Must(t, err)
	want := []transfer.Entry{{Name: "a/1", Size: 1, Version: first.Version()}, {Name: "a/2", Size: 2, Version: second.Version()}}
	if !slices.Equal(got, want) {
		t.Errorf("got %v; want %v", got, want)
	}
	got, err = b.client.List(testbed.Context(t), "c")
	if len(got) != 0 || err != nil {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestServerLearnsThatAClientHasGone(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	noticed, gone := make(chan transfer.Peer, 9), make(chan transfer.Peer, 9)
	listen := func(t *testing.T, timeout time.Duration) *bed {
		return newBed(t, setup{proxied: true, spread: 2, client: transfer.ClientConfig{Credential: []byte("me")}, server: transfer.ServerConfig{
			OnNotice: func(p transfer.Peer, _ []byte) { noticed <- p }, OnGone: func(p transfer.Peer) { gone <- p }, GoneTimeout: timeout,
		}})
	}
	number := func(b *bed, remote *transfer.Remote) uint64 {
		succeeds(b.t, remote.Write(b.t.Context(), transfer.Batch{Notice: []byte{}}))
		return (<-noticed).Client
	}
	wantGone := func(t *testing.T, client uint64) {
		t.Helper()
		p := testbed.Receive(t, gone)
		if p.Client != client || string(p.Credential) != "me" || len(gone) > 0 {
			t.Errorf("%+v and %d more have gone; want client %d", p, len(gone), client)
		}
	}
	t.Run("closed", func(t *testing.T) {
		b := listen(t, time.Hour)
		remote := b.share(nil, transfer.RegionConfig{})
		before := number(b, remote)
		b.client.BreakLink(0)
		b.client.BreakLink(1)
		if number(b, remote) != before {
			t.Error("a short outage made a new client")
		}
		allUp(t, b.client)
		testbed.Must(t, b.client.Close())
		wantGone(t, before)
	})
	t.Run("cut off", func(t *testing.T) {
		b := listen(t, time.Millisecond)
		remote := b.share(nil, transfer.RegionConfig{})
		before := number(b, remote)
		for _, p := range b.proxies {
			p.freezeAnswers()
			p.reset()
		}
		wantGone(t, before)
		b.proxies[0].thaw()
		after := number(b, remote)
		if after == before {
			t.Error("the client has returned under its old number")
		}
		testbed.Must(t, b.server.Close())
		testbed.Receive(t, b.server.Done())
		wantGone(t, after)
	})
}

func TestWaitingInACallbackIsAnError(t *testing.T) {
	b := newBed(t, setup{})
	p := b.publish("region", b.memory(1, 100), transfer.RegionConfig{})
	remote, local, ctx := b.open("region"), b.region(2, 100), testbed.Context(t)
	other := b.region(3, 100)
	errs := make(chan []error, 1)
	var read *transfer.Transfer
	testbed.Must(t, b.clientSide.Post(func() {
		read = remote.Read(ctx, whole(local))
		_, dialErr := transfer.Dial(ctx, b.clientSide, b.addrs, transfer.ClientConfig{})
		_, listenErr := transfer.Listen(b.clientSide, []string{testenv.HostPort(0)}, transfer.ServerConfig{})
		_, openErr := b.client.Open(ctx, "region")
		_, listErr := b.client.List(ctx, "")
		errs <- []error{read.Wait(), dialErr, listenErr, openErr, listErr}
	}))
	all := testbed.Receive(t, errs)
	testbed.Must(t, b.serverSide.Post(func() {
		errs <- []error{p.Withdraw(ctx), b.server.Shutdown(ctx), remote.Read(ctx, whole(other)).Wait()}
	}))
	for _, err := range append(all, testbed.Receive(t, errs)...) {
		wantError(t, err, conn.ErrInvalid, "another goroutine")
	}
	succeeds(t, read)
}

// The link passes small packets, as one with a wrong MTU does.
func TestLinkThatDropsFullPacketsNeverComesUp(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const size = 1 << 20
	b := newBed(t, setup{proxied: true})
	b.proxies[0].locked(func() { b.proxies[0].largest = 1400 })
	c, err := transfer.Dial(testbed.Context(t), b.clientSide, b.addrs, transfer.ClientConfig{})
	testbed.Must(t, err)
	defer c.Close()
	b.client = c
	mem := b.memory(1, size)
	roundTrip(b, b.share(mem, transfer.RegionConfig{}), mem, b.region(2, size))
	wantError(t, c.Links()[0].Err, nil)
}

func TestOnGoneFollowsTheClientsLastPrepare(t *testing.T) {
	preparing, gone := make(chan struct{}), make(chan struct{})
	goneFirst := make(chan bool, 1)
	b := newBed(t, setup{server: transfer.ServerConfig{
		Prepare: func(ctx context.Context, _ transfer.Peer, _ string) error {
			close(preparing)
			<-ctx.Done()
			select {
			case <-gone:
			case <-time.After(50 * time.Millisecond):
			}
			goneFirst <- isClosed(gone)
			return nil
		},
		OnGone: func(transfer.Peer) { close(gone) },
	}})
	go func() { _, _ = b.client.Open(t.Context(), "slow") }()
	testbed.Receive(t, preparing)
	testbed.Must(t, b.client.Close())
	if testbed.Receive(t, goneFirst) {
		t.Error("OnGone ran during Prepare")
	}
	testbed.Receive(t, gone)
}
