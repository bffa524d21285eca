package device

import "github.com/rdmareactor/rdmareactor/verbs"

// Each further CQ of a device is cqGrowth times the size of the last, and after
// a failure we try one that much smaller. Drivers add a spare entry and round up
// to a power of two, so we ask for one entry less than such a size.
const (
	cqGrowth    = 4
	minCQSize   = 1 << 10
	firstCQSize = 1 << 13
	maxCQSize   = 1 << 20

	// Where queues are pinned, the first CQ serves all the connections that fit in
	// the usual locked-memory limit, and none takes more than a few MiB.
	firstPinnedCQSize = 1 << 14
	maxPinnedCQSize   = 1 << 16

	// The queues of a device in this process take memory only as they fill. So
	// its first SRQ is deep enough for the window of a long link.
	firstInProcessCQSize = 1 << 17

	// An SRQ may claim one part in srqShare of its CQ.
	srqShare = 4
)

const (
	// pinnedSendQueue is the most bytes that a pinned send queue should take on a
	// device with windows, where a few requests move a large message.
	pinnedSendQueue = 16 << 10
	// framedSendDepth is for the other adapters, where each frame of a large message takes
	// a slot. Their slots are small, and this is the most before bnxt_re doubles its ring.
	framedSendDepth = 127
)

func pinnedSendDepth(can verbs.Capabilities, s verbs.QPSizes) int {
	if can.Windows {
		return pinnedSendQueue / sendSlotSize(s)
	}
	return framedSendDepth
}

// sendSlotSize is the memory that one request takes in mlx5's send queue. No
// attribute reports it, and the other drivers' slots are smaller.
func sendSlotSize(s verbs.QPSizes) int {
	const overhead, segment, inlineHeader, block = 192, 16, 4, 64
	size := overhead + max(segment*s.SendSegments, inlineHeader+s.Inline)
	return (size + block - 1) / block * block
}

// clamp fits a spec to the device.
func (d *Device) clamp(spec Spec) Spec {
	sizes, can := &spec.Sizes, d.info.Capabilities
	sizes.SendDepth = min(sizes.SendDepth, d.info.Limits.QueueDepth)
	sizes.ReceiveDepth = min(sizes.ReceiveDepth, d.info.Limits.QueueDepth)
	if can.PinnedQueues {
		sizes.SendDepth = min(sizes.SendDepth, pinnedSendDepth(can, *sizes))
	}
	// Otherwise a peer that ignores its credits could take the receives of others, and end their connections.
	spec.Shared = spec.Shared && can.SRQ && (can.RNRRetry || can.ReceiveLimits)
	if spec.Shared {
		sizes.ReceiveDepth = 0
	}
	return spec
}

// nextCQSize is the size of the CQ that the device should get next.
func (d *Device) nextCQSize() int {
	size, limit := firstCQSize, maxCQSize
	if d.info.Capabilities.PinnedQueues {
		size, limit = firstPinnedCQSize, maxPinnedCQSize
	} else if d.info.Capabilities.InProcess {
		size = firstInProcessCQSize
	}
	for range d.groups {
		size = min(cqGrowth*size, limit)
	}
	return size
}

// cqEntries is the room that a QP needs in its CQ.
func cqEntries(s verbs.QPSizes) int { return s.SendDepth + s.ReceiveDepth }
