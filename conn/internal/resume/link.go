package resume

import (
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// LinkPath is the path of one link. Each of its control frames must end with what its
// Link's AppendTrailer gives.
type LinkPath interface {
	path.Path
	Sending() bool
	// SendControl has a control frame sent, which no data frame stands in for.
	SendControl()
}

// Link is one link's part in a Path. It implements path.Events.
type Link struct {
	path  *Path
	below LinkPath
	// held counts the frames that the owner has not released.
	held     int
	released func()
	// waiting holds the frames that are not taken yet, with their credits. So a paused
	// owner has one window of them, however many links come and go.
	waiting fifo.Queue[path.Frame]
	status  path.Frame
}

func (l *Link) current() bool { return l.path.link == l }

// AppendTrailer ends a control frame.
func (l *Link) AppendTrailer(body []byte) []byte {
	p := l.path
	t := wire.Trailer{Received: p.received, Ended: p.ended, Timeout: p.announcedTimeout(), Last: p.refusesLinks(), Resting: p.resting}
	p.estimate.stamp(&t, p.clock())
	p.liveness.Sent()
	p.told = p.received
	return t.Append(body)
}

// Frame implements path.Events.
func (l *Link) Frame(f *path.Frame) error {
	p := l.path
	if f.Kind.IsData() && (!l.current() || l.waiting.Len() > 0 || l.behindAnother()) {
		f.Alone = false
		l.waiting.Push(*f)
		l.status = path.Frame{Kind: wire.Reply, Status: f.Status}
		f = &l.status
	} else if !f.Kind.IsData() && l.current() {
		err := p.noteTrailer(f.Body)
		if err != nil {
			return err
		}
	}
	if !l.current() {
		return nil
	}
	p.heard()
	if !p.everHeard {
		p.everHeard = true
		p.events.Writable()
	}
	p.peerStatus = f.Status
	return l.pass(f)
}

func (l *Link) behindAnother() bool {
	holder := l.path.holder
	return holder != nil && holder != l && holder.held > 0
}

func (l *Link) pass(f *path.Frame) error {
	p := l.path
	if f.Kind.IsData() {
		p.wake()
		p.holder = l
		p.received++
		l.held++
	}
	return p.events.Frame(f)
}

func (l *Link) passWaiting() error {
	for l.waiting.Len() > 0 && !l.behindAnother() {
		l.status = l.waiting.Pop()
		l.status.Status = l.path.peerStatus
		err := l.pass(&l.status)
		if err != nil {
			return err
		}
	}
	return nil
}

// Writable implements path.Events.
func (l *Link) Writable() { l.path.events.Writable() }

// Failed implements path.Events.
func (l *Link) Failed(cause error) {
	if l.current() {
		l.path.events.Failed(cause)
	}
}

// Close releases what a link that is gone had left, and calls released when the owner
// has done so too.
func (l *Link) Close(released func()) {
	for l.waiting.Len() > 0 {
		l.below.Release(l.waiting.Pop().Buffer)
	}
	l.released = released
	if l.held == 0 {
		released()
	}
}
