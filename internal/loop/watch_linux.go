package loop

import (
	"github.com/panjf2000/gnet/v2/pkg/netpoll"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const both = verbs.Readable | verbs.Writable

type watch struct {
	poller *poller
	slot   *slot
	ready  func(verbs.Readiness)
	want   verbs.Readiness
	// directWatch is not nil while an Assist waits on the descriptor in the poller's place.
	directWatch *directWatch
}

func (w *watch) deliver(events netpoll.IOEvent) {
	var ready verbs.Readiness
	if events&(netpoll.ReadEvents|netpoll.ErrEvents) != 0 {
		ready |= verbs.Readable
	}
	if events&(netpoll.WriteEvents|netpoll.ErrEvents) != 0 {
		ready |= verbs.Writable
	}
	ready &= w.want
	if ready != 0 {
		w.ready(ready)
	}
}

func (w *watch) Want(want verbs.Readiness) error {
	if want == w.want {
		return nil
	}
	if w.directWatch != nil {
		w.directWatch.close()
		w.want = 0
	}
	// gnet can change a registration only to one that includes reading.
	if w.want != 0 && want&verbs.Readable == 0 {
		err := w.poller.net.Delete(w.slot.FD)
		if err != nil {
			return err
		}
		w.want = 0
	}
	var err error
	attachment := &w.slot.PollAttachment
	switch {
	case want == verbs.Writable:
		err = w.poller.net.AddWrite(attachment, false)
	case want == verbs.Readable && w.want == 0:
		err = w.poller.net.AddRead(attachment, false)
	case want == verbs.Readable:
		err = w.poller.net.ModRead(attachment, false)
	case want == both && w.want == 0:
		err = w.poller.net.AddReadWrite(attachment, false)
	case want == both:
		err = w.poller.net.ModReadWrite(attachment, false)
	}
	if err == nil {
		w.want = want
	}
	return err
}

func (w *watch) Favour() {
	p := w.poller
	p.gotInput = true
	if p.busiest != w {
		p.busiest, p.tries = w, 0
	} else if p.tries < maxTries {
		p.tries++
	}
}

func (w *watch) Stop() {
	if w.poller.busiest == w {
		w.poller.busiest, w.poller.tries = nil, 0
	}
	if w.slot.watch == w {
		// If this fails, closing the descriptor removes it all the same.
		_ = w.Want(0)
		w.slot.watch = nil
	}
}
