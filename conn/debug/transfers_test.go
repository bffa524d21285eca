//go:build linux

package debug

import (
	"context"
	"fmt"
	"html"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// transferBed is a server with one region, and the status page of its clients' reactor.
type transferBed struct {
	t                      *testing.T
	serverSide, clientSide *reactor.Reactor
	server                 *transfer.Server
	page                   *handler
}

const (
	regionName = "<script>pages</script>\n\u202e"
	regionSize = 1 << 10
)

func newTransferBed(t *testing.T, cfg transfer.ServerConfig) *transferBed {
	b := &transferBed{t: t, serverSide: bed.Reactor(t, reactor.Config{}), clientSide: bed.Reactor(t, reactor.Config{})}
	var err error
	cfg.Conn.HeartbeatTimeout = testenv.Patience
	b.server, err = transfer.Listen(b.serverSide, []string{testenv.HostPort(0)}, cfg)
	bed.Must(t, err)
	t.Cleanup(func() { _ = b.server.Close() })
	// Unpinned bytes need the server's loop, so holding that loop holds the transfers.
	_, err = b.server.Publish(regionName, make([]byte, regionSize), transfer.RegionConfig{Access: conn.RemoteRead | conn.RemoteWrite, Unpinned: true})
	bed.Must(t, err)
	b.page = patient(b.clientSide)
	return b
}

func (b *transferBed) dial() (*transfer.Client, *transfer.Remote) {
	client, err := transfer.Dial(bed.Context(b.t), b.clientSide, []string{b.server.Addrs()[0].String()}, transfer.ClientConfig{
		OutageTimeout: testenv.Patience, Conn: conn.Config{HeartbeatTimeout: testenv.Patience},
	})
	bed.Must(b.t, err)
	b.t.Cleanup(func() { _ = client.Close() })
	remote, err := client.Open(bed.Context(b.t), regionName)
	bed.Must(b.t, err)
	return client, remote
}

func (b *transferBed) batch(length int) transfer.Batch {
	return transfer.Batch{Local: bed.Register(b.t, make([]byte, length), conn.LocalWrite), Ranges: []transfer.Range{{Length: length}}}
}

func (b *transferBed) holdServer() (release func()) {
	held, released := make(chan struct{}), make(chan struct{})
	bed.Must(b.t, b.serverSide.Post(func() {
		close(held)
		<-released
	}))
	bed.Receive(b.t, held)
	return sync.OnceFunc(func() { close(released) })
}

// await returns the only transfer, once it is in the state.
func (b *transferBed) await(state string) (found batch) {
	b.t.Helper()
	bed.Until(b.t, "the transfer is "+state, func() bool {
		all := fetch(b.t, b.page, "").Reactors[0].Transfers
		if len(all) == 1 {
			found = all[0]
		}
		return found.State == state
	})
	return found
}

func TestShowsATransferUntilItEnds(t *testing.T) {
	testenv.CheckLeaks(t)
	noticed := make(chan struct{})
	takeNotice := sync.OnceFunc(func() { close(noticed) })
	defer takeNotice()
	b := newTransferBed(t, transfer.ServerConfig{OnNotice: func(transfer.Peer, []byte) { <-noticed }})
	client, remote := b.dial()
	release := b.holdServer()
	defer release()
	work := b.batch(regionSize)
	work.Notice = []byte("a-secret-notice")
	write := remote.Write(bed.Context(t), work)

	found, addr := b.await("moving"), b.server.Addrs()[0].String()
	want(t, "transfer", found, batch{
		Operation: "write", Region: regionName, Server: addr, State: "moving", Started: found.Started,
		BytesTotal: regionSize, Links: 1, LinksUp: 1,
	})
	page := body(t, b.page, "")
	wantPhrases(t, page, "Transfers in progress (1)", "0 B of 1.0 KiB", "links up: 1 of 1", "to</span> <code>"+addr)
	wantPhrases(t, html.UnescapeString(page), strconv.Quote(regionName))
	for _, text := range []string{page, body(t, b.page, "format=json")} {
		if strings.Contains(text, "<script") || strings.Contains(text, string(work.Notice)) {
			t.Error("the region's markup or the notice reached the output")
		}
	}

	release()
	want(t, "bytes landed", b.await("notifying").BytesLanded, regionSize)
	takeNotice()
	bed.Must(t, write.Wait())
	want(t, "transfers after the end", fetch(t, b.page, "").Reactors[0].TransferCount, 0)

	bed.Must(t, client.Close())
	bed.Receive(t, client.Done())
	for range status.Clients(b.page.probes[0].engine()).All {
		t.Error("the reactor keeps a closed client")
	}
}

func TestShowsWhyATransferDoesNotMove(t *testing.T) {
	b := newTransferBed(t, transfer.ServerConfig{})
	client, remote := b.dial()
	release := b.holdServer()
	defer release()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	read := remote.Read(ctx, b.batch(1))
	b.await("moving")
	cancel()
	want(t, "error", b.await("failing").Error, context.Canceled.Error())
	release()
	bed.Receive(t, read.Done())

	bed.Must(t, b.serverSide.Shutdown(bed.Context(t)))
	bed.Until(t, "the link is down", func() bool { return client.Links()[0].Err != nil })
	remote.Read(t.Context(), b.batch(1))
	want(t, "links up", b.await("no link").LinksUp, 0)
}

func TestListsOnlyTheOldestTransfers(t *testing.T) {
	const started = maxTransfers + 10
	b := newTransferBed(t, transfer.ServerConfig{})
	var remotes [2]*transfer.Remote
	for i := range remotes {
		_, remotes[i] = b.dial()
	}
	defer b.holdServer()()
	var oldest, listed []int64
	for i := range started {
		remotes[i%2].Read(t.Context(), b.batch(i+1))
		oldest = append(oldest, int64(i+1))
	}
	r := fetch(t, b.page, "").Reactors[0]
	for _, found := range r.Transfers {
		listed = append(listed, found.BytesTotal)
	}
	if r.TransferCount != started || !slices.Equal(listed, oldest[:maxTransfers]) {
		t.Errorf("of %d transfers, those of these sizes are listed: %v", r.TransferCount, listed)
	}
	wantPhrases(t, body(t, b.page, ""), fmt.Sprintf("the oldest %d of %d", maxTransfers, started))
}
