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

// takeNews tells the pairs of the next word that may have been rung, and reports whether
// there was one. It notes how far it has come, since a pair's callback may end the goroutine.
func (c *channel) takeNews() bool {
	if c.slots == 0 {
		if c.word%wordsPerGroup == 0 && !c.nextGroup() {
			return false
		}
		c.slots = c.ours.words[c.word].Swap(0)
		c.word++
	}
	// Telling a pair can close the last one, and unmap the doorbell.
	for c.slots != 0 {
		slot := (c.word-1)*wordBits + bits.TrailingZeros64(c.slots)
		c.slots &= c.slots - 1
		if slot < len(c.pairs) && c.pairs[slot] != nil {
			c.pairs[slot].rung()
		}
	}
	if c.word*wordBits >= len(c.pairs) {
		c.word = 0
	}
	return true
}

func (c *channel) nextGroup() bool {
	if c.groups == 0 && c.ours.groups.Load() != 0 {
		c.groups = c.ours.groups.Swap(0)
	}
	c.word = bits.TrailingZeros64(c.groups) % wordBits * wordsPerGroup
	found := c.groups != 0
	c.groups &= c.groups - 1
	return found
}
