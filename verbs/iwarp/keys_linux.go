package iwarp

import (
	"fmt"
	"math/rand/v2"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// tagBits is the low part of a key, which a window changes at each bind.
const tagBits = 8

const remoteRights = verbs.RemoteRead | verbs.RemoteWrite

// grant is what a key stands for: a region, or a window on one. Nothing keeps a
// grant's memory from one callback to the next without looking its key up
// again, which is what makes revoking it immediate.
type grant struct {
	domain *domain
	mem    []byte
	// base is the address by which peers name mem[0].
	base   uint64
	key    uint32
	access verbs.Access

	isWindow, closed bool
	// While a window is bound, these are what it shows and to whom.
	parent *grant
	qp     *streamQP
	// windows counts those bound to a region.
	windows int
}

// keyTable finds grants by the upper bits of their keys.
type keyTable struct {
	// A retired key stays for a while, with a nil grant.
	grants  map[uint32]*grant
	retired fifo.Queue[uint32]
	recent  *grant
}

func (t *keyTable) add(g *grant) error {
	if len(t.grants)-t.retired.Len() >= maxKeys {
		return fmt.Errorf("iwarp: all %d regions and windows are in use: %w", maxKeys, syscall.ENOMEM)
	}
	for {
		// The top-level generator is ChaCha8, so past keys tell nothing of the next.
		g.key = rand.Uint32()
		_, taken := t.grants[g.key>>tagBits]
		if !taken && g.key>>tagBits != 0 {
			t.grants[g.key>>tagBits] = g
			g.domain.users++
			return nil
		}
	}
}

func (t *keyTable) remove(g *grant) {
	if g.closed {
		return
	}
	g.closed, g.mem, t.recent = true, nil, nil
	g.domain.users--
	t.grants[g.key>>tagBits] = nil
	t.retired.Push(g.key >> tagBits)
	if t.retired.Len() > keyQuarantine {
		delete(t.grants, t.retired.Pop())
	}
}

func (t *keyTable) find(key uint32) *grant {
	g := t.recent
	if g != nil && g.key == key {
		return g
	}
	g = t.grants[key>>tagBits]
	if g == nil || g.key != key {
		return nil
	}
	t.recent = g
	return g
}

// refusals are the faults for one kind of remote access. RDMAP guards the source
// of a Read and DDP the target of a Write, each with its own codes.
type refusals struct {
	right                     verbs.Access
	key, stream, wrap, bounds rdmap.Fault
}

var (
	remoteRead  = refusals{verbs.RemoteRead, rdmap.SourceSTag, rdmap.SourceStream, rdmap.SourceWrap, rdmap.SourceBounds}
	remoteWrite = refusals{verbs.RemoteWrite, rdmap.SinkSTag, rdmap.SinkStream, rdmap.SinkWrap, rdmap.SinkBounds}
)

// lent returns the memory that the peer names, if it may have it. An empty
// range is not checked (RFC 5041, section 5.2).
func (q *streamQP) lent(key uint32, addr, size uint64, use *refusals) ([]byte, rdmap.Fault) {
	if size == 0 {
		return nil, rdmap.None
	}
	g := q.stack.keys.find(key)
	switch {
	case g == nil || g.access&remoteRights == 0:
		return nil, use.key
	case g.domain != q.domain || g.isWindow && g.qp != q:
		return nil, use.stream
	case g.access&use.right == 0:
		return nil, rdmap.AccessRights
	case addr+size < addr:
		return nil, use.wrap
	case addr < g.base || addr+size-g.base > uint64(len(g.mem)):
		return nil, use.bounds
	default:
		return g.mem[addr-g.base:][:size], rdmap.None
	}
}
