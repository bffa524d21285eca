package transfer

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"
)

// maxOpening is how many Opens a connection may have unanswered.
const maxOpening = 4096

// binding is one version of a Remote. A batch moves all its bytes through one binding.
type binding struct {
	remote *Remote
	handle uint64
	// The first Grant sets these.
	ticket, version uint64
	size            int
	rights          uint8

	transfers map[*Transfer]struct{}
	// blocked is for how long the first Open has had no link.
	blocked time.Duration
	ended   bool
}

// bind starts to open whichever version now has the name.
func (r *Remote) bind() {
	c := r.client
	r.binding = &binding{remote: r, handle: c.nextSerial()}
	c.opening[r.binding] = struct{}{}
	c.unasked.Push(r.binding)
}

func (b *binding) granted() bool { return b.ticket != 0 }

// sendOpens asks one link which version has each name. The others ask for that one when
// they need it, so that they cannot disagree.
func (c *Client) sendOpens() {
	if c.unasked.Len() == 0 || c.opensPosted {
		return
	}
	k := c.preferred()
	for k != nil && k.up && k.opening < maxOpening && c.unasked.Len() > 0 {
		b := c.unasked.Pop()
		if !b.ended {
			k.open(b)
		}
	}
	c.unasked.Trim()
}

// leaveOpensToLoop has them sent in one turn, and so in full frames. A loop that kept pace
// with another goroutine would spend its credits on a few each, and wait a round trip for more.
func (c *Client) leaveOpensToLoop() {
	if c.opensPosted {
		return
	}
	err := c.reactor.Post(func() { c.onLoop(func() { c.opensPosted = false }) })
	c.opensPosted = err == nil
}

func (b *binding) grant(m message) {
	r := b.remote
	b.ticket, b.version, b.size, b.rights = m.ref, binary.BigEndian.Uint64(m.body), m.size, m.code
	r.size, r.version = b.size, b.version
	delete(r.client.opening, b)
	r.opened(nil)
	for _, t := range inOrder(b.transfers) {
		t.begin()
	}
}

// supersede sends new batches to the next version.
func (b *binding) supersede() {
	r := b.remote
	if r.binding == b && r.err == nil {
		r.older = append(r.older, b)
		r.bind()
	}
}

// endIfUnused lets the server have back an old version.
func (b *binding) endIfUnused() {
	if b != b.remote.binding && len(b.transfers) == 0 {
		b.end(ErrReplaced)
	}
}

func (b *binding) end(cause error) {
	if b.ended {
		return
	}
	r, c := b.remote, b.remote.client
	follows := errors.Is(cause, ErrReplaced)
	if follows {
		b.supersede()
	}
	b.ended = true
	delete(c.opening, b)
	r.older = slices.DeleteFunc(r.older, func(other *binding) bool { return other == b })
	if r.binding == b || r.err != nil {
		r.refuse(cause)
	}
	for _, t := range inOrder(b.transfers) {
		if follows && r.err == nil && t.untouched() {
			t.rebind()
		} else {
			t.fail(cause)
		}
	}
	for _, l := range c.links {
		if l.current != nil {
			l.current.closeIfUnused(l.current.routes[b.handle])
		}
	}
}
