//go:build linux && rdmavm

package kernel

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// onNoDevice is the guest's address that only pairing reaches by RDMA.
const onNoDevice = "198.18.0.1"

// pairingOn starts a reactor that has the default provider, on some devices or on all.
func pairingOn(t *testing.T, devices string) *reactor.Reactor {
	provider := reactor.Any{RDMA: ibv.Provider{SkipSIW: true, Devices: devices}}
	return bed.Reactor(t, reactor.Config{Provider: provider, SharedMemory: reactor.SharedMemoryOff})
}

func listenOnNoDevice(t *testing.T, r *reactor.Reactor, cfg conn.Config) *conn.Listener {
	cfg.OnMessage = bed.Echo
	ln, err := conn.Listen(r, onNoDevice+":0", cfg)
	bed.Must(t, err)
	return ln
}

// untilInTime repeats an attempt whose probe was late, as one can be on an emulated machine
// or a new link. A failure is remembered for its address, so each needs a new listener.
func untilInTime(t *testing.T, attempt func() (fallback error)) {
	bed.Until(t, "a probe is answered in time", func() bool { return !strings.Contains(fmt.Sprint(attempt()), "answer within") })
}

func dialInTime(t *testing.T, client, server *reactor.Reactor, dialling, listening conn.Config) (ln *conn.Listener, c *conn.Conn) {
	untilInTime(t, func() error {
		ln = listenOnNoDevice(t, server, listening)
		c = bed.Dial(t, client, ln, dialling)
		return c.Info().Fallback
	})
	return ln, c
}

func packetsReceived(t *testing.T, device string) int {
	text, err := os.ReadFile("/sys/class/infiniband/" + device + "/ports/1/hw_counters/rcvd_pkts")
	bed.Must(t, err)
	count, err := strconv.Atoi(strings.TrimSpace(string(text)))
	bed.Must(t, err)
	return count
}

func TestEchoFindsAPortThatHasNoIPv4Address(t *testing.T) {
	onceInGuest(t)
	shell(t, "ip address delete 192.0.2.1/24 dev roce0; ip address delete 203.0.113.1/24 dev spare0")
	defer shell(t, "ip address add 192.0.2.1/24 dev roce0; ip address add 203.0.113.1/24 dev spare0")
	t.Setenv("RDMAREACTOR_SHARED_MEMORY", "off")
	const size, mtu = 200_000, 1024
	before := packetsReceived(t, "rxe0")
	server := echo(t, "server -addr %s:0", onNoDevice)
	var got report
	untilInTime(t, func() error {
		got = reportOf(t, echo(t, "client -addr %s -n 20 -size %d -json", server.Listening(), size))
		return errors.New(got.Fallback)
	})
	stop(server)
	packets := packetsReceived(t, "rxe0") - before
	if got.Provider != "ibv" || packets < 2*got.Messages*size/mtu {
		t.Errorf("the client reports %+v, and the port has received %d packets", got, packets)
	}
}

func TestPairingFallsBackOnALinkThatDropsRoCE(t *testing.T) {
	onceInGuest(t)
	shell(t, `ip link add name pair0 type veth peer name pair1
		ip address add 192.168.80.1/24 dev pair0
		ip address add 192.168.80.2/24 dev pair1
		for end in pair0 pair1; do
			echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
			ip link set $end up
			rdma link add rxe_$end type rxe netdev $end
		done`)
	client, server := pairingOn(t, "rxe_pair0"), pairingOn(t, "rxe_pair1")
	// The devices go first, because only a running reactor lets go of them.
	defer shell(t, "rdma link delete rxe_pair0; rdma link delete rxe_pair1; ip link delete pair0")
	ln, first := dialInTime(t, client, server, conn.Config{}, conn.Config{})
	info := first.Info()
	first.Abort()
	dial := func() conn.Info {
		var cfg conn.Config
		events, began := bed.Record(&cfg), time.Now()
		c := bed.Dial(t, client, ln, cfg)
		defer c.Abort()
		t.Logf("after %v: %v, %v", time.Since(began), c.Info().Pairing, c.Info().Fallback)
		bed.Must(t, c.Send([]byte("hello")))
		events.Expect(t, []byte("hello"))
		return c.Info()
	}
	if info.Pairing == nil || info.Device != "rxe_pair0" {
		t.Fatalf("on a good link the connection has %+v", info)
	}
	shell(t, "tc qdisc add dev pair0 root netem loss 100%; tc qdisc add dev pair1 root netem loss 100%")
	for _, why := range []string{"pairing: ", "remembered"} {
		info = dial()
		if info.Provider != "iwarp" || !strings.Contains(fmt.Sprint(info.Fallback), why) {
			t.Errorf("the connection is on %s because of %v; want TCP, and %q", info.Provider, info.Fallback, why)
		}
	}
}

func TestADialThroughARelayIsNotPaired(t *testing.T) {
	onceInGuest(t)
	client := pairingOn(t, "")
	ln, direct := dialInTime(t, client, pairingOn(t, ""), conn.Config{}, conn.Config{})
	relay, err := net.Listen("tcp", onNoDevice+":0")
	bed.Must(t, err)
	var relays sync.WaitGroup
	forward := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	relays.Go(func() {
		for {
			near, err := relay.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", ln.Addr().String())
			if err != nil {
				t.Error(err)
				return
			}
			relays.Go(func() { forward(far, near) })
			relays.Go(func() { forward(near, far) })
		}
	})
	defer relays.Wait()
	defer relay.Close()

	relayed, err := conn.Dial(bed.Context(t), client, relay.Addr().String(), conn.Config{})
	bed.Must(t, err)
	defer relayed.Abort()
	info := relayed.Info()
	if info.Provider != "iwarp" || !strings.Contains(fmt.Sprint(info.Fallback), "a proxy or NAT") {
		t.Errorf("through the relay the connection has %+v", info)
	}
	info = direct.Info()
	if info.Pairing == nil {
		t.Errorf("without the relay the connection has %+v", info)
	}
}

func TestATransferWithOneAddressUsesEveryPort(t *testing.T) {
	onceInGuest(t)
	const size = 4 << 20
	source, copied := bed.Payload(1, size), make([]byte, size)
	ctx, near, far := bed.Context(t), pairingOn(t, ""), pairingOn(t, "")
	var client *transfer.Client
	untilInTime(t, func() error {
		cfg := conn.Config{HeartbeatTimeout: testenv.Patience}
		server, err := transfer.Listen(far, []string{onNoDevice + ":0"}, transfer.ServerConfig{Conn: cfg})
		bed.Must(t, err)
		_, err = server.Publish("weights", source, transfer.RegionConfig{Access: conn.RemoteRead})
		bed.Must(t, err)
		client, err = transfer.Dial(ctx, near, []string{server.Addrs()[0].String()}, transfer.ClientConfig{Conn: cfg})
		bed.Must(t, err)
		if client.Links()[0].Device == "iwarp0" {
			return errors.New("no answer within a probe's time")
		}
		return nil
	})
	remote, err := client.Open(ctx, "weights")
	bed.Must(t, err)
	batch := transfer.Batch{Local: bed.Register(t, copied, conn.LocalWrite), Ranges: []transfer.Range{{Length: size}}}
	bed.Until(t, "both devices have carried bytes", func() bool {
		clear(copied)
		bed.Must(t, remote.Read(ctx, batch).Wait())
		if !bytes.Equal(copied, source) {
			t.Fatal("the copy differs")
		}
		carried := map[string]int64{}
		for _, link := range client.Links() {
			carried[link.Device] += link.BytesRead - link.BytesCopied
		}
		return carried["rxe0"] > 0 && carried["rxe1"] > 0
	})
	links := client.Links()
	if len(links) != 4 {
		t.Errorf("two ports at each end give the links %+v", links)
	}
}

func TestAPairedConnectionOutlivesItsDevice(t *testing.T) {
	onceInGuest(t)
	cfg := conn.Config{Resume: testenv.Patience, BreakTimeout: time.Minute}
	listening := cfg
	events := bed.Record(&cfg)
	_, c := dialInTime(t, pairingOn(t, ""), pairingOn(t, ""), cfg, listening)
	defer c.Abort()
	before := c.Info()
	if before.Pairing == nil || before.Device != "rxe0" {
		t.Fatalf("the connection has %+v", before)
	}
	testenv.RemoveDevice(t)()
	message := bed.Payload(1, 100_000)
	bed.Must(t, c.Send(message))
	events.Expect(t, message)
	after := c.Info()
	late := strings.Contains(fmt.Sprint(after.Fallback), "answer within")
	if !late && (after.Pairing == nil || after.Device != "rxe1") {
		t.Errorf("after the removal the connection has %+v", after)
	}
}
