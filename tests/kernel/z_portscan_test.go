//go:build linux && rdmavm

package kernel

import (
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

const (
	onSIW6 = "2001:db8:2::1"
	// onSecond belongs to siw1, whose link leads to the namespace "outside".
	onSecond = "192.168.79.1"
	embedded = "iwarp0"
)

// holdChannels gives the event channels that are still open to a process that lasts
// as long as the guest. Otherwise our exit would destroy the damaged listeners.
func holdChannels(t *testing.T) {
	var channels []uintptr
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		target, _ := os.Readlink(link)
		if target == "/dev/infiniband/rdma_cm" {
			fd, _ := strconv.Atoi(filepath.Base(link))
			channels = append(channels, uintptr(fd))
		}
	}
	// The first three are closed, since sleep would close them itself.
	none := ^uintptr(0)
	_, err := syscall.ForkExec("/bin/sleep", []string{"sleep", "infinity"}, &syscall.ProcAttr{Files: append([]uintptr{none, none, none}, channels...)})
	bed.Must(t, err)
}

// scannedSite is a listener and its client.
type scannedSite struct {
	*conn.Listener
	t       *testing.T
	client  *reactor.Reactor
	opened  <-chan *conn.Conn
	log     process.Output
	ends    []bed.End
	scanned []string
}

func listen(t *testing.T, client *reactor.Reactor, provider verbs.Provider, host string, spread ...*reactor.Reactor) *scannedSite {
	t.Helper()
	s, cfg := &scannedSite{t: t, client: client}, conn.Config{OnMessage: bed.Echo, Spread: spread}
	s.opened = bed.Record(&cfg).Opened
	r := bed.Reactor(t, reactor.Config{Provider: provider, Logger: slog.New(slog.NewTextHandler(&s.log, nil))})
	var err error
	s.Listener, err = conn.Listen(r, net.JoinHostPort(host, "0"), cfg)
	bed.Must(t, err)
	return s
}

func (s *scannedSite) at(host string) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr(host), s.Addr().Port())
}

func (s *scannedSite) recoveries() int {
	return strings.Count(s.log.String(), "siw dropped a listening socket")
}

// reach connects to host, where the listener must answer on the device.
func (s *scannedSite) reach(host, device string) {
	s.t.Helper()
	var cfg conn.Config
	end := bed.End{Recorder: bed.Record(&cfg)}
	var err error
	end.Conn, err = conn.Dial(bed.Context(s.t), s.client, s.at(host).String(), cfg)
	bed.Must(s.t, err)
	got := bed.Receive(s.t, s.opened).Info().Device
	if got != device {
		s.t.Errorf("the dial of %s came in on %s, not %s", host, got, device)
	}
	s.ends = append(s.ends, end)
}

// knock opens a TCP connection and closes it at once, and reports whether it was
// refused. Package net would leave siw the time to accept it.
func (s *scannedSite) knock(host string) (refused bool) {
	addr := s.at(host)
	family, sa := syscall.AF_INET6, syscall.Sockaddr(&syscall.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())})
	if addr.Addr().Is4() {
		family, sa = syscall.AF_INET, &syscall.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	fd, err := syscall.Socket(family, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	bed.Must(s.t, err)
	err = syscall.Connect(fd, sa)
	_ = syscall.Close(fd)
	return errors.Is(err, syscall.ECONNREFUSED)
}

// withstands wants scans to do nothing.
func (s *scannedSite) withstands(host string) {
	s.t.Helper()
	s.scanned = append(s.scanned, host)
	for range 20 {
		if s.knock(host) {
			s.t.Fatalf("a scan of %s has closed the port", host)
		}
	}
	s.reach(host, embedded)
}

// recovers scans host until siw has dropped its socket there.
func (s *scannedSite) recovers(host, device string) {
	s.t.Helper()
	s.reach(host, device)
	before := s.recoveries()
	bed.Until(s.t, "a scan ends siw's socket, unless this kernel is rid of that fault", func() bool { return s.recoveries() > before || s.knock(host) })
	// The dial retries until the listener has noticed.
	s.reach(host, embedded)
	s.withstands(host)
}

// finish wants every connection to work still, and closing to end the stand-ins.
func (s *scannedSite) finish(recoveries int) {
	s.t.Helper()
	for i, end := range s.ends {
		payload := bed.Payload(i, 20_000)
		bed.Must(s.t, end.Send(payload))
		end.Expect(s.t, payload)
		bed.Must(s.t, end.Close())
		bed.Must(s.t, bed.Receive(s.t, end.Closed))
	}
	got := s.recoveries()
	if got != recoveries {
		s.t.Errorf("got %d recoveries, want %d:\n%s", got, recoveries, &s.log)
	}
	bed.Must(s.t, s.Close())
	bed.Receive(s.t, s.Done())
	for _, host := range s.scanned {
		if !s.knock(host) {
			s.t.Errorf("the port is still open on %s", host)
		}
	}
}

// TestAListenerOutlivesAPortScan leaves behind a device and listeners that the kernel
// cannot destroy safely, so it comes last: tests/vm/run ends with this package, and this
// file has the last name in it.
func TestAListenerOutlivesAPortScan(t *testing.T) {
	if !testenv.InGuest() {
		t.Fatal("this test runs only under tests/vm/run")
	}
	if !testenv.OnSIW() {
		t.Skip("it uses both kinds of device in the run on siw")
	}
	defer holdChannels(t)
	shell(t, `[ ! -e /sys/class/infiniband/siw1 ] || exit 0
		ip netns add outside; ip link add inside0 type veth peer name outside0 netns outside
		ip address add `+onSecond+`/24 dev inside0; ip link set inside0 up
		ip -n outside address add 192.168.79.2/24 dev outside0; ip -n outside link set outside0 up
		rdma link add siw1 type siw netdev inside0`)
	client := bed.Reactor(t, reactor.Config{})
	run := func(name string, test func(*testing.T)) {
		complaints := func() int { return strings.Count(shell(t, "dmesg"), "siw_destroy_listen") }
		before := complaints()
		// The listener's reactor has ended when this returns.
		t.Run(name, test)
		if complaints() != before {
			t.Errorf("%s: the kernel was made to destroy a damaged listener", name)
		}
	}

	for _, host := range []string{onSIW, onSIW6} {
		run("ibv on "+host, func(t *testing.T) {
			s := listen(t, client, ibv.Provider{}, host)
			s.recovers(host, "siw0")
			s.finish(1)
		})
	}
	run("ibv on the wildcard, spread to another reactor", func(t *testing.T) {
		s := listen(t, client, ibv.Provider{}, "", bed.Reactor(t, reactor.Config{}))
		s.recovers(onSIW, "siw0")
		s.recovers(onSIW6, "siw0")
		s.reach(onSecond, "siw1")
		s.reach(onRoCE, "rxe0")
		s.finish(2)
	})
	for _, provider := range []verbs.Provider{ibv.Provider{}, reactor.Any{RDMA: ibv.Provider{}}} {
		run(provider.Name()+" on loopback", func(t *testing.T) {
			s := listen(t, client, provider, "127.0.0.1")
			s.recovers(onSecond, "siw1")
			process.New(t, "ip", "netns", "exec", "outside", testenv.Example(t, "echo"),
				"client", "-provider", "iwarp", "-addr", s.at(onSecond).String(), "-n", "1", "-timeout", "2s").Start().Fails(1)
			if len(s.opened) > 0 {
				t.Error("the stand-in admitted another machine")
			}
			s.finish(1)
		})
	}
	// Here the embedded provider has the TCP port from the start.
	for _, host := range []string{onSIW, "::"} {
		run("any on "+host, func(t *testing.T) {
			s := listen(t, client, reactor.Any{}, host)
			s.reach(onSIW, embedded)
			s.withstands(onSIW)
			s.finish(0)
		})
	}
}
