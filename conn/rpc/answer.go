package rpc

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

func (l *link) replied(h wire.Header, rest []byte) error {
	written, body, err := wire.ParseReply(h, rest)
	if err != nil {
		return err
	}
	return l.answered(h.ID, answer{body: body, written: written})
}

func (l *link) failed(h wire.Header, rest []byte) error {
	failure, err := wire.ParseFailure(h, rest)
	if err != nil {
		return err
	}
	return l.answered(h.ID, answer{err: errorOf(failure), refused: failure.Status.Refused()})
}

// answer is the Reply or Failure that ends a call.
type answer struct {
	body    []byte
	written uint64
	err     error
	refused bool
}

// answered returns an error if the server broke the protocol.
func (l *link) answered(id uint64, a answer) error {
	c := l.client
	c.mu.Lock()
	k := l.calls[id]
	if d := &l.direct; !d.guest.Stopped() {
		d.note(k != nil && k == d.alone && len(a.body) <= smallCall)
		d.alone = nil
		d.guest.Signal()
	}
	switch {
	case k == nil:
		// The caller has given up.
		c.mu.Unlock()
		return nil
	case a.written > 0 && (k.loan == nil || a.written > uint64(k.loan.slice.Len())):
		c.mu.Unlock()
		return fmt.Errorf("a reply claims to have written %d bytes, more than its call's buffer", a.written)
	case k.loan != nil:
		return k.loan.answeredAndUnlock(a)
	}
	k.finished, k.mayHaveRun = true, !a.refused
	k.detachLocked()
	if k.stream != nil {
		k.stream.endLocked(a.body, a.err)
	}
	c.mu.Unlock()
	k.finish(&a)
	return nil
}
