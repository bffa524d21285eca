package ring

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// onLoop runs a step of a test on a hub's loop.
func onLoop[T any](t *testing.T, h *Hub, step func() (T, error)) (T, error) {
	t.Helper()
	return loop.Call(t.Context(), h.loop, step)
}

func newHub(t *testing.T) *Hub {
	t.Helper()
	l, err := loop.New(loop.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		l.Post(l.Stop)
		<-l.Done()
	})
	return NewHub(l, nil)
}

var idle = User{Poll: func() {}}

func TestReactorAtItsLimitNeitherOffersNorAcceptsRings(t *testing.T) {
	h := newHub(t)
	h.pairs = maxPairs
	_, offerErr := onLoop(t, h, func() (*Offer, error) { return h.Offer(idle, nil) })
	_, acceptErr := onLoop(t, h, func() (*Pair, error) { return h.Accept(make([]byte, offerSize), idle) })
	if !errors.Is(offerErr, ErrBusy) || !errors.Is(acceptErr, ErrBusy) {
		t.Errorf("the offer got %v, and the answer %v", offerErr, acceptErr)
	}
}

func TestStrangerOnTheSocketIsDroppedAndTheOfferStands(t *testing.T) {
	testenv.CheckLeaks(t)
	dialler, listener, attached := newHub(t), newHub(t), make(chan *Pair, 1)
	offer, err := onLoop(t, dialler, func() (*Offer, error) { return dialler.Offer(idle, func(p *Pair) { attached <- p }) })
	if err != nil {
		t.Fatal(err)
	}
	unsealed, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(unsealed)
	for _, packet := range [][]byte{{packetWake}, {packetDoorbells}, append([]byte{packetPair}, make([]byte, 100)...), {0xff}} {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
		err = errors.Join(err, unix.Connect(fd, socketName(offer.Body[1:]).address()),
			unix.Sendmsg(fd, packet, unix.UnixRights(unsealed, unsealed, unsealed), nil, 0))
		n, _ := unix.Read(fd, make([]byte, 1))
		if errors.Join(err, unix.Close(fd)) != nil || n > 0 {
			t.Fatalf("after the packet %x: %v, and %d bytes came", packet, err, n)
		}
	}
	theirs, err := onLoop(t, listener, func() (*Pair, error) { return listener.Accept(offer.Body, idle) })
	if err != nil {
		t.Fatal(err)
	}
	for h, p := range map[*Hub]*Pair{dialler: <-attached, listener: theirs} {
		left, _ := onLoop(t, h, func() (int, error) {
			p.Leave()
			p.Close()
			return h.pairs + len(h.accepted) + len(h.dialled) + maxGrowth - h.growth, nil
		})
		if left != 0 {
			t.Errorf("a hub without rings still counts %d", left)
		}
	}
}

// Packets that piled up would keep the loop from sleeping, and hide the socket's end.
func TestWakeUpsDoNotPileUpBehindADoorbellThatIsAlwaysRung(t *testing.T) {
	dialler, listener, attached := newHub(t), newHub(t), make(chan *Pair, 1)
	offer, err := onLoop(t, dialler, func() (*Offer, error) { return dialler.Offer(idle, func(p *Pair) { attached <- p }) })
	if err != nil {
		t.Fatal(err)
	}
	theirs, err := onLoop(t, listener, func() (*Pair, error) { return listener.Accept(offer.Body, idle) })
	if err != nil {
		t.Fatal(err)
	}
	defer listener.loop.Post(theirs.Close)
	ours := <-attached
	waiting, err := onLoop(t, dialler, func() (int, error) {
		defer ours.Close()
		for range 100 {
			ours.channel.ours.set(ours.slot)
			theirs.channel.sendWake()
			ours.channel.receive(verbs.Readable)
		}
		return unix.IoctlGetInt(ours.channel.fd, unix.SIOCINQ)
	})
	if err != nil || waiting > 1 {
		t.Errorf("%d packets are waiting: %v", waiting, err)
	}
}
