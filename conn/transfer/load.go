package transfer

import (
	"weak"

	"github.com/rdmareactor/rdmareactor/conn"
)

// This file has the pages of a slice brought into memory, at either end, before a loop
// touches them.

func (c *Client) isFileBacked(local *conn.Region) bool {
	if len(local.Bytes()) <= smallRegion {
		// Finding out would cost more than its few pages.
		return false
	}
	key := weak.Make(local)
	backed, known := c.fileBacked.Get(key)
	if !known {
		backed = mapsFile(local.Bytes())
		c.fileBacked.Add(key, backed)
	}
	return backed
}

// loadsLocally is false where a device pins the local memory, and moves the bytes itself.
func (k *connection) loadsLocally(t *Transfer) bool {
	return t.fileBacked && (k.info.Capabilities.InProcess || k.mustCopy(t) || len(k.routes[t.binding.handle].keys) == 0)
}

func (k *connection) mayLoad() bool { return k.loading < k.quota.limit }

func (k *connection) loadLocally(s *slice) (started bool) {
	c, parts := k.client, make([][]byte, len(s.ranges))
	for i, r := range s.ranges {
		parts[i] = s.transfer.local.Bytes()[r.Local:][:r.Length]
	}
	return c.loaders.add(func() {
		loadPages(parts)
		c.locked(func() {
			// The end of a connection takes back its slices.
			if k.up {
				k.loadRemotely(s)
			}
		})
	})
}

func (k *connection) loadRemotely(s *slice) {
	if s.copied || s.abandoned || !s.route.loadFirst {
		k.loaded(s)
		return
	}
	s.awaitsAck, s.age = true, 0
	k.sendEncoded(s.request(kindLoad, nil))
}

// loaded sends a slice that is still wanted.
func (k *connection) loaded(s *slice) {
	t := s.transfer
	if s.abandoned || t.err != nil {
		k.remove(s)
		t.advance()
		return
	}
	s.loading, s.awaitsAck, s.age = false, false, 0
	k.loading -= s.cost()
	k.transmit(s)
}
