package faulttest

import (
	"math"
	"math/bits"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const pageSize = 4096

// Profile is what one driver does, as read from its source in rdma-core and Linux.
// Limits that firmware sets are usual values, and are not confirmed.
type Profile struct {
	// Transport is the one that the adapter speaks.
	Transport verbs.Transport

	name, unusable string
	// A zero SRQDepth means no SRQs.
	limits  verbs.Limits
	inline  int
	windows bool
	// queuesPerPage doorbell records share a pinned page, if the driver has them.
	queuesPerPage int
	// These return what a size within the limits is rounded to, and its pinned bytes.
	cq  func(depth int) (granted, bytes int)
	srq func(depth, segments int) (granted, bytes int)
	qp  func(verbs.QPSizes) (granted verbs.QPSizes, bytes int)
}

// ProfileNamed returns nil if there is no such profile.
func ProfileNamed(name string) *Profile {
	for _, p := range []Profile{
		mlx5, bnxtRE, irdma, erdma,
		mlx5.without("efa", "it has no reliable queue pairs"),
		mlx5.without("mlx5-no-roce", "RoCE is switched off, so its port has no GID table"),
	} {
		if p.name == name {
			return &p
		}
	}
	return nil
}

// without makes the profile of a device that can carry no connection.
func (p Profile) without(name, reason string) Profile {
	p.name, p.unusable = name, reason
	return p
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// pow2 rounds up to a power of two, and leaves zero alone.
func pow2(n int) int {
	if n == 0 {
		return 0
	}
	return 1 << bits.Len(uint(n-1))
}

const mlx5SRQDepth = 1<<15 - 1

// See providers/mlx5: verbs.c, srq.c and, for the size of a window, qp.c.
var mlx5 = Profile{
	name: "mlx5", Transport: verbs.RoCE, inline: 828, windows: true, queuesPerPage: 64,
	limits: verbs.Limits{
		QueueDepth: 1 << 15, CQDepth: 1<<22 - 1, SRQDepth: mlx5SRQDepth, Segments: 30, ReadSegments: 30,
		MessageSize: 1 << 30, WindowSize: min(1<<31, math.MaxInt),
	},
	cq: func(depth int) (int, int) { return pow2(depth+1) - 1, 64 * pow2(depth+1) },
	srq: func(depth, segments int) (int, int) {
		slots := 2*depth + 1
		if slots > mlx5SRQDepth {
			slots = depth + 1
		}
		return pow2(depth+1) - 1, pow2(slots) * pow2(16+16*segments)
	},
	qp: func(s verbs.QPSizes) (verbs.QPSizes, int) {
		const overhead, inlineHeader = 192, 4
		slot := roundUp(overhead+max(16*s.SendSegments, inlineHeader+s.Inline), 64)
		sendBytes := pow2(s.SendDepth * slot)
		s.SendDepth, s.Inline, s.ReceiveDepth = sendBytes/slot, slot-overhead-inlineHeader, pow2(s.ReceiveDepth)
		return s, sendBytes + s.ReceiveDepth*pow2(16*s.ReceiveSegments)
	},
}

// See providers/bnxt_re/verbs.c. This is the worst pairing: a provider that doubles
// a CQ, on a kernel that then rounds it up. The provider cannot allocate a window,
// and drops the completion of a flushed SRQ receive, so package ibv claims neither.
var bnxtRE = Profile{
	name: "bnxt_re", Transport: verbs.RoCE, inline: 96,
	limits: verbs.Limits{
		QueueDepth: 1<<16 - 130, CQDepth: 1<<20 - 1, Segments: 6, ReadSegments: 6, MessageSize: 1 << 30,
	},
	cq: func(depth int) (int, int) { return pow2(2*depth + 1), 32 * pow2(2*depth+1) },
	qp: func(s verbs.QPSizes) (verbs.QPSizes, int) {
		// A send slot has a record of its sequence numbers, and 128 slots are reserved.
		bytes := roundUp((128+16)*pow2(s.SendDepth+1+128), pageSize)
		if s.ReceiveDepth > 0 {
			bytes += 128 * pow2(s.ReceiveDepth+1)
		}
		return s, bytes
	},
}

// An E810 in iWARP mode; see providers/irdma: uverbs.c and uk.c.
var irdma = Profile{
	name: "irdma", Transport: verbs.IWARP, inline: 101,
	limits: verbs.Limits{QueueDepth: 4063, CQDepth: 1<<20 - 2, Segments: 13, ReadSegments: 1, MessageSize: 1<<31 - 1},
	cq:     func(depth int) (int, int) { return depth, 32*2*(depth+1) + pageSize },
	qp: func(s verbs.QPSizes) (verbs.QPSizes, int) {
		// A slot is 1, 2, 4 or 8 quanta of 32 bytes, and each queue reserves some.
		quanta := func(segments, inline int) int { return pow2(max((segments+2)/2, (inline+53)/31)) }
		send := pow2(s.SendDepth*quanta(s.SendSegments, s.Inline) + 258)
		receive := pow2(s.ReceiveDepth*quanta(s.ReceiveSegments, 0) + 1)
		return s, 32*(send+receive) + pageSize
	},
}

// See providers/erdma/erdma_verbs.c. The kernel reports the one segment of a receive
// as the limit for sends too.
var erdma = Profile{
	name: "erdma", Transport: verbs.IWARP, inline: 96,
	limits: verbs.Limits{QueueDepth: 8192, CQDepth: 1 << 20, Segments: 1, ReadSegments: 1, MessageSize: 1 << 30},
	cq:     func(depth int) (int, int) { return pow2(max(64, depth)), 32 * pow2(max(64, depth)) },
	qp: func(s verbs.QPSizes) (verbs.QPSizes, int) {
		return s, roundUp(32*pow2(4*s.SendDepth), pageSize) + 32*pow2(s.ReceiveDepth)
	},
}
