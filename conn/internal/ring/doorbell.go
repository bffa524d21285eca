package ring

import (
	"math/bits"
	"sync/atomic"
	"unsafe"
)

const (
	doorbellSize     = 4 << 10
	doorbellFileSize = 2 * doorbellSize
	wordBits         = 64
	wordsPerGroup    = maxPairs / wordBits / wordBits
)

// doorbell is how one reactor tells another which rings have news. It is a bit for each,
// so it cannot overflow, and the worst that a peer can write there is a needless look.
type doorbell struct {
	// armed asks whoever sets a bit to wake the reader through the socket.
	armed atomic.Uint64
	// groups has a bit for each wordsPerGroup words that may have one set.
	groups atomic.Uint64
	words  [maxPairs / wordBits]atomic.Uint64
}

func doorbellOf(file []byte, which int) *doorbell {
	return (*doorbell)(unsafe.Pointer(&file[which*doorbellSize]))
}

// set reports whether the reader must be woken.
func (d *doorbell) set(slot uint32) (wake bool) {
	word := slot / wordBits % uint32(len(d.words))
	d.words[word].Or(1 << (slot % wordBits))
	d.groups.Or(1 << (word / wordsPerGroup))
	return d.armed.Load() != 0 && d.armed.Swap(0) != 0
}

// takeGroup tells the pairs of the next group that has been rung. It reports whether there
// was one. A group is small enough for one step of the loop.
func (c *channel) takeGroup() bool {
	if c.groups == 0 {
		if c.ours.groups.Load() == 0 {
			return false
		}
		c.groups = c.ours.groups.Swap(0)
		if c.groups == 0 {
			return false
		}
	}
	first := bits.TrailingZeros64(c.groups) * wordsPerGroup
	c.groups &= c.groups - 1
	// Telling a pair can close the last one, and unmap the doorbell.
	for word := first; word < first+wordsPerGroup && word*wordBits < len(c.pairs); word++ {
		for set := c.ours.words[word].Swap(0); set != 0; set &= set - 1 {
			slot := word*wordBits + bits.TrailingZeros64(set)
			if slot < len(c.pairs) && c.pairs[slot] != nil {
				c.pairs[slot].rung()
			}
		}
	}
	return true
}
