//go:build linux && netns

package network

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/datagram"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// configure runs ip once for each line. It is for use inside netns.Run.
func configure(t *testing.T, script string) {
	t.Helper()
	for line := range strings.Lines(strings.TrimSpace(script)) {
		process.New(t, "ip", strings.Fields(line)...).Start().Succeeds()
	}
}

// kinds are the addresses that a name's labels stand for. A dead one has no route, an
// absent one no neighbour, a silent one drops packets, and a mute one takes the TCP
// connection and says nothing.
var kinds = map[string]string{
	"good": "10.7.0.1", "refusing": "10.7.0.2", "mute": "10.7.0.3", "silent": "10.7.0.4", "absent": "10.7.0.5", "dead": "10.8.0.1",
	"good6": "fd07::1", "refusing6": "fd07::2", "mute6": "fd07::3", "silent6": "fd07::4", "dead6": "fd08::1",
}

const wiring = `
	link add near type veth peer name far
	link set far up
	link set near up
	address add 10.7.0.1/24 dev near
	address add 10.7.0.2/24 dev near
	address add 10.7.0.3/24 dev near
	address add fd07::1/64 dev near nodad
	address add fd07::2/64 dev near nodad
	address add fd07::3/64 dev near nodad
	address add fe80::7/64 dev near nodad
	neighbour add 10.7.0.4 lladdr 02:00:00:00:00:04 dev near
	neighbour add fd07::4 lladdr 02:00:00:00:00:04 dev near`

// ownResolver answers for silent.good.test with those two addresses. The labels noa
// and noaaaa make it ignore such queries.
func ownResolver(t *testing.T) *net.Resolver {
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	bed.Must(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	go func() {
		for buffer := make([]byte, 1500); ; {
			n, from, err := socket.ReadFrom(buffer)
			var m dnsmessage.Message
			if err != nil || m.Unpack(buffer[:n]) != nil {
				return
			}
			if answer(&m) {
				reply, _ := m.Pack()
				_, _ = socket.WriteTo(reply, from)
			}
		}
	}()
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", socket.LocalAddr().String())
	}}
}

func answer(m *dnsmessage.Message) bool {
	q := m.Questions[0]
	m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
	for label := range strings.SplitSeq(strings.ToLower(q.Name.String()), ".") {
		record := dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}}
		addr, _ := netip.ParseAddr(kinds[label])
		switch {
		case label == "noa" && q.Type == dnsmessage.TypeA, label == "noaaaa" && q.Type == dnsmessage.TypeAAAA:
			return false
		case addr.Is4() && q.Type == dnsmessage.TypeA:
			record.Body = &dnsmessage.AResource{A: addr.As4()}
		case addr.Is6() && q.Type == dnsmessage.TypeAAAA:
			record.Body = &dnsmessage.AAAAResource{AAAA: addr.As16()}
		default:
			continue
		}
		m.Answers = append(m.Answers, record)
	}
	return true
}

// result is what one dialler made of one address.
type result struct {
	reached bool
	took    time.Duration
	err     error
}

func TestWeReachWhateverPackageNetReaches(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		configure(t, wiring)
		server, resolver := onAny(t), ownResolver(t)
		good := map[netip.Addr]bool{}
		for _, host := range []string{kinds["good"], kinds["good6"], "127.0.0.1", "::1", "fe80::7%near"} {
			_, err := conn.Listen(server, net.JoinHostPort(host, "http"), conn.Config{})
			bed.Must(t, err)
			good[netip.MustParseAddr(host).WithZone("")] = true
		}
		for _, kind := range []string{"mute", "mute6"} {
			ln, err := net.Listen("tcp", net.JoinHostPort(kinds[kind], "80"))
			bed.Must(t, err)
			defer ln.Close()
		}
		near, err := net.InterfaceByName("near")
		bed.Must(t, err)

		// The table says whether we must arrive. Package net need not.
		table := map[string]bool{fmt.Sprintf("[fe80::7%%%d]:80", near.Index): true}
		for _, addr := range strings.Fields(`10.7.0.1:80 10.7.0.1:080 10.7.0.1:+80 10.7.0.1:http 10.7.0.1:HTTP [10.7.0.1]:80 :80 0.0.0.0:80 [::]:80
			[::1]:80 [0:0:0:0:0:0:0:1]:80 [FD07::1]:80 [::ffff:10.7.0.1]:80 [::ffff:a07:1]:80 [::ffff:0.0.0.0]:80 [fe80::7%near]:80
			localhost:80 LOCALHOST:80 [localhost]:80 good.test:80 GOOD.Test.:80 _x.good.test:80 good6.test:80 good6.good.test:80
			noaaaa.good.test:80 noa.good6.test:80 dead.refusing.silent.dead6.refusing6.silent6.good.test:80`) {
			table[addr] = true
		}
		for _, addr := range strings.Fields(`10.7.0.1 10.7.0.1:81 10.7.0.1:65616 10.7.0.1:-80 10.7.0.1:nosuch 10.7.0.01:80 fd07::1:80 [fe80::7%nosuch]:80
			nothing.test:80 good..test:80 tcp://good.test:80`) {
			table[addr] = false
		}
		for bad := range kinds {
			if !strings.HasPrefix(bad, "good") {
				table[bad+".test:80"] = false
				table[bad+".good.test:80"], table[bad+".good6.test:80"], table["good."+bad+".test:80"] = true, true, true
			}
		}

		const limit = 5 * time.Second
		measure := func(dial func(context.Context) (netip.AddrPort, error)) result {
			ctx, cancel := context.WithTimeout(t.Context(), limit)
			defer cancel()
			began := time.Now()
			remote, err := dial(ctx)
			return result{err == nil && good[remote.Addr().Unmap().WithZone("")], time.Since(began), err}
		}
		var (
			all                    sync.WaitGroup
			mu                     sync.Mutex
			byNet, byUs            int
			slowestNet, slowestOwn time.Duration
			clients                = []*reactor.Reactor{bed.Reactor(t, reactor.Config{}), onAny(t)}
		)
		for addr, reachable := range table {
			all.Go(func() {
				theirs := measure(func(ctx context.Context) (netip.AddrPort, error) {
					c, err := (&net.Dialer{Resolver: resolver}).DialContext(ctx, "tcp", addr)
					if err != nil {
						return netip.AddrPort{}, err
					}
					defer c.Close()
					return c.RemoteAddr().(*net.TCPAddr).AddrPort(), nil
				})
				for _, client := range clients {
					ours := measure(func(ctx context.Context) (netip.AddrPort, error) {
						cfg := conn.Config{Resolver: resolver, NoRetry: true}
						if !reachable {
							cfg.HandshakeTimeout = 300 * time.Millisecond
						}
						c, err := conn.Dial(ctx, client, addr, cfg)
						if err != nil {
							return netip.AddrPort{}, err
						}
						return c.Info().Remote, nil
					})
					if ours.reached != reachable || theirs.reached && !ours.reached {
						t.Errorf("%s on %s: package net has %+v, and we %+v", addr, client.Provider(), theirs, ours)
					}
					mu.Lock()
					if ours.reached {
						byUs, slowestOwn = byUs+1, max(slowestOwn, ours.took)
					}
					if theirs.reached {
						byNet, slowestNet = byNet+1, max(slowestNet, theirs.took)
					}
					mu.Unlock()
				}
			})
		}
		all.Wait()
		byNet, byUs = byNet/len(clients), byUs/len(clients)
		t.Logf("of %d addresses, package net reached %d within %v, and we %d within %v", len(table), byNet, slowestNet, byUs, slowestOwn)
		if 2*byNet < byUs {
			t.Error("package net reached too little for a comparison")
		}
	})
}

func TestSourceIsTheAddressNearestToThePeer(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		host := netns.NewHost(t)
		for _, addr := range []string{"10.7.0.2/24", "10.9.0.2/32"} {
			host.Command("ip", "address", "add", addr, "dev", netns.FarDevice).Start().Succeeds()
		}
		configure(t, "address add 10.7.0.1/24 dev "+netns.NearDevice+"\n route add 10.9.0.0/24 via 10.7.0.2")
		r := bed.Reactor(t, reactor.Config{})
		for peer, want := range map[string]string{netns.FarAddr: netns.NearAddr, "10.7.0.2": "10.7.0.1", "10.9.0.2": "10.7.0.1"} {
			route, err := conn.FindRoute(bed.Context(t), r, peer+":1", conn.Config{Source: netns.NearDevice})
			if err != nil || route.Source.String() != want {
				t.Errorf("to %s: got %v, %v; want %s", peer, route.Source, err, want)
			}
		}
	})
}

func TestAListenersAddressCanBeDialledWithoutIPv6(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		bed.Must(t, os.WriteFile("/proc/sys/net/ipv6/conf/all/disable_ipv6", []byte("1"), 0))
		for _, r := range []*reactor.Reactor{bed.Reactor(t, reactor.Config{}), onAny(t)} {
			ln, err := conn.Listen(r, ":0", conn.Config{})
			bed.Must(t, err)
			bed.Dial(t, r, ln, conn.Config{NoRetry: true})
		}
	})
}

func TestASilentAddressHidesNoDatagramPeer(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		configure(t, wiring)
		// The embedded provider gives up on a silent address after twice as long.
		cfg := datagram.Config{Resolver: ownResolver(t), Timeout: 4 * time.Second}
		e, err := datagram.Open(bed.Context(t), onAny(t), kinds["good"]+":80", cfg)
		bed.Must(t, err)
		mute, err := net.ListenPacket("udp", kinds["mute"]+":80")
		bed.Must(t, err)
		defer mute.Close()
		for _, name := range []string{"mute.refusing.good.test:80", "silent.good.test:80"} {
			peer, err := e.Resolve(bed.Context(t), name)
			if err != nil || peer.IP() != e.Addr().Addr() {
				t.Errorf("%s: got %v, %v", name, peer, err)
			}
		}
	})
}

func onAny(t *testing.T) *reactor.Reactor {
	return bed.Reactor(t, reactor.Config{Provider: reactor.Any{}})
}
