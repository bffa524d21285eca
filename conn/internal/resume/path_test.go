package resume

import (
	"encoding/binary"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// testLink is one end's LinkPath. Its frames wait in inFlight until the test carries them.
type testLink struct {
	path.Path
	link     *Link
	inFlight []path.Frame
	control  bool
	held     int
}

const linkWindow = 8

func (*testLink) Sending() bool         { return true }
func (*testLink) Announce(path.Status)  {}
func (l *testLink) SendControl()        { l.control = true }
func (l *testLink) Release(path.Buffer) { l.held-- }

func (l *testLink) Send(kind wire.Kind, body []byte) bool {
	if len(l.inFlight) >= linkWindow {
		return false
	}
	l.inFlight = append(l.inFlight, path.Frame{Kind: kind, Body: append([]byte(nil), body...)})
	return true
}

func (l *testLink) Flush(path.Hints) bool {
	if l.control {
		l.control, l.inFlight = false, append(l.inFlight, path.Frame{Kind: wire.Update, Body: l.link.AppendTrailer(nil)})
	}
	return true
}

// end numbers the frames that it sends, and checks those that it gets.
type end struct {
	*Path
	t              *testing.T
	below          *testLink
	sent, received uint32
	unreleased     int
}

func (*end) Writable()          {}
func (e *end) Failed(err error) { e.t.Fatal(err) }

func (e *end) Frame(f *path.Frame) error {
	if !f.Kind.IsData() {
		return nil
	}
	number := binary.BigEndian.Uint32(f.Body)
	if number != e.received {
		e.t.Fatalf("got frame %d in the place of %d", number, e.received)
	}
	e.received, e.unreleased = e.received+1, e.unreleased+1
	return nil
}

func (e *end) connect(first bool) {
	e.below = new(testLink)
	e.below.link = e.Attach(e.below, Route{}, first)
}

// take has the oldest of the peer's frames arrive.
func (e *end) take(from *end) {
	if len(from.below.inFlight) == 0 {
		return
	}
	f := from.below.inFlight[0]
	from.below.inFlight = from.below.inFlight[1:]
	if f.Kind.IsData() {
		e.below.held++
	}
	err := e.below.link.Frame(&f)
	if err != nil {
		e.t.Fatal(err)
	}
}

func (e *end) releaseAll() {
	for ; e.unreleased > 0; e.unreleased-- {
		e.Release(path.Buffer{})
	}
}

func TestFramesArriveOnceAndInOrderWhateverLinksAreLost(t *testing.T) {
	for seed := range uint64(200) {
		random, shared := rand.New(rand.NewPCG(seed, 0)), new(Shared)
		var ends [2]*end
		for i := range ends {
			ends[i] = &end{t: t, Path: New(Config{
				Shared: shared, Buffers: &bulk.Cache{OnFirstIdle: func() {}}, FrameBody: 1000, Limit: 5000,
				Timeout: time.Second, Dialled: i == 0, Now: func() time.Time { return time.Unix(0, 0) },
			})}
			ends[i].Notify(ends[i])
			ends[i].connect(true)
		}
		links := []*testLink{ends[0].below, ends[1].below}
		for range 2000 {
			i := random.IntN(2)
			e, choice := ends[i], random.IntN(100)
			switch {
			case choice < 30:
				body := binary.BigEndian.AppendUint32(nil, e.sent)
				if e.Send(wire.Packed, append(body, make([]byte, random.IntN(997))...)) {
					e.sent++
				}
			case choice < 70:
				e.take(ends[1-i])
			case choice < 90:
				e.Flush(path.Hints{})
			case choice < 99:
				e.releaseAll()
			default:
				for _, e := range ends {
					e.Detach()
					e.below.link.Close(func() {})
					e.connect(false)
					links = append(links, e.below)
				}
			}
		}
		for range 2000 {
			for i, e := range ends {
				e.releaseAll()
				e.Flush(path.Hints{})
				ends[1-i].take(e)
			}
		}
		for i, e := range ends {
			if e.sent == 0 || ends[1-i].received != e.sent {
				t.Fatalf("seed %d: %d of %d frames arrived", seed, ends[1-i].received, e.sent)
			}
			e.Close()
		}
		for _, l := range links {
			if l.held != 0 || shared.logged != 0 {
				t.Fatalf("seed %d: a link is owed %d frames, and the logs count %d bytes", seed, l.held, shared.logged)
			}
		}
	}
}
