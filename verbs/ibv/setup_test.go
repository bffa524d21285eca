//go:build rdmavm && ibverbs

package ibv_test

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func TestASendMayFollowAcceptAtOnce(t *testing.T) {
	n := newNode(t)
	listener, dst := n.listen(here())
	var client, server *endpoint
	for tries := 1; ; tries++ {
		client = n.dial(dst)
		client.receive()
		server = n.equip(n.next(listener, verbs.EventConnectRequest).ID)
		server.receive()
		get(n, func() (int, error) {
			err := server.id.Accept(terms)
			if err != nil {
				return 0, err
			}
			return server.qp.PostSend([]verbs.SendRequest{inline("first")})
		})
		e := n.anyNext(client.id, "the answer")
		if e.Kind == verbs.EventEstablished {
			break
		}
		// A dial on siw fails if the message arrives before it has read the reply.
		overtaken := testenv.OnSIW() && e.Status == -int(syscall.EINVAL)
		if !overtaken || tries == 20 {
			t.Fatalf("try %d: %v", tries, e.Err())
		}
	}
	if testenv.OnSIW() {
		// siw overlooks what comes right behind its reply, until more comes.
		server.send(inline("second"))
	}
	got := string(client.mem[:client.completion().Bytes])
	if got != "first" {
		t.Fatalf("received %q", got)
	}
}

func TestBothEndsLearnThatTheirMTUsDiffer(t *testing.T) {
	if testenv.OnSIW() {
		t.Skip("TCP settles the segment size on iWARP")
	}
	n := newNode(t)
	listener, dst := n.listen(here())
	// One device is both ends, with a smaller MTU by the time that it answers.
	restore := func() { run(t, "ip link set roce0 mtu 1500") }
	defer restore()
	run(t, "ip link set roce0 mtu 9000")
	client := n.dial(dst)
	server := n.equip(n.next(listener, verbs.EventConnectRequest).ID)
	restore()
	n.do(func() error { return server.id.Accept(terms) })
	for _, e := range []*endpoint{client, server} {
		err := n.next(e.id, verbs.EventConnectError).Err()
		if !errors.Is(err, syscall.EMSGSIZE) || !strings.Contains(err.Error(), "is 4096 and the listener's only 1024") {
			t.Errorf("got %v", err)
		}
	}
}

func TestADatagramQPTakesTheCurrentMTU(t *testing.T) {
	n := newNode(t)
	run(t, "ip link set spare0 mtu 9000")
	defer run(t, "ip link set spare0 mtu 1500")
	id, _ := n.bind(verbs.Datagram, at("203.0.113.1", 0))
	n.equip(id)
	if read(n, id.Path).MTU != 4096 {
		t.Errorf("the path is %+v", read(n, id.Path))
	}
}

func TestAListenerLearnsThatItsAddressHasMoved(t *testing.T) {
	const moving = "192.168.78.1"
	n := newNode(t)
	run(t, "ip addr add "+moving+"/24 dev roce0")
	listener := n.newID(verbs.Reliable)
	n.until("the address to get its GID", func() bool { return listener.Bind(at(moving, 0)) == nil })
	n.startListening(listener, 8)
	run(t, "ip addr del "+moving+"/24 dev roce0")
	run(t, "ip addr add "+moving+"/24 dev spare0")
	defer run(t, "ip addr del "+moving+"/24 dev spare0")

	n.next(listener, verbs.EventAddrChange)
	local := read(n, listener.Path).Local
	n.wait(listener.Close)
	listener, local = n.listen(local)
	connect(n, n, listener, local)
}

func TestAListenerMayHaveAnotherTrafficClassThanItsDialler(t *testing.T) {
	n := newNode(t)
	listener, dst := n.listen(here())
	client := n.dial(dst)
	server := n.equip(n.next(listener, verbs.EventConnectRequest).ID)
	n.do(func() error { return server.id.SetOptions(verbs.IDOptions{TypeOfService: 106}) })
	n.do(func() error { return server.id.Accept(terms) })
	n.next(client.id, verbs.EventEstablished)
	n.next(server.id, verbs.EventEstablished)
	client.says(server, "hello")
	server.says(client, "hello to you")
}
