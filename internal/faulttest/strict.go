package faulttest

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// maxBreaches is how many are reported; the first is the one that matters.
const maxBreaches = 16

// Strict returns a provider that holds inner's devices to a profile, and calls
// report for each breach of its rules. Zero lockedMemory means no limit.
func Strict(inner verbs.Provider, profile *Profile, lockedMemory int, report func(error)) *Provider {
	p := Wrap(inner, 1)
	p.profile, p.lockedMemory, p.report = profile, lockedMemory, report
	return p
}

// breach reports a broken rule, and returns it for the call that broke it.
func (p *Provider) breach(format string, args ...any) error {
	err := fmt.Errorf("%s: %w", p.profile.name, fmt.Errorf(format, args...))
	if p.breaches.Add(1) <= maxBreaches {
		p.report(err)
	}
	return err
}

// Pinned is the number of bytes that count against the locked-memory limit now.
func (p *Provider) Pinned() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pinned.total(p.profile)
}

// pinned is locked memory: bytes, and queues that each need a doorbell record.
type pinned struct{ bytes, queues int }

func (m pinned) total(profile *Profile) int {
	if profile == nil || profile.queuesPerPage == 0 {
		return m.bytes
	}
	return m.bytes + pageSize*((m.queues+profile.queuesPerPage-1)/profile.queuesPerPage)
}

func pinnedQueue(bytes int) pinned { return pinned{roundUp(bytes, pageSize), 1} }

func (p *Provider) pin(m pinned) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	after := pinned{p.pinned.bytes + m.bytes, p.pinned.queues + m.queues}
	if p.lockedMemory > 0 && after.total(p.profile) > p.lockedMemory {
		return fmt.Errorf("pin %d KiB beside %d KiB: %w", m.bytes>>10, p.pinned.total(p.profile)>>10, verbs.ErrLockedMemory)
	}
	p.pinned = after
	return nil
}

func (p *Provider) unpin(m pinned) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pinned = pinned{p.pinned.bytes - m.bytes, p.pinned.queues - m.queues}
}

// restrict leaves a description only what both its device and the profile have.
func (p *Profile) restrict(info *verbs.DeviceInfo) {
	limits, can := &info.Limits, &info.Capabilities
	limits.QueueDepth = min(limits.QueueDepth, p.limits.QueueDepth)
	limits.CQDepth = min(limits.CQDepth, p.limits.CQDepth)
	limits.SRQDepth = min(limits.SRQDepth, p.limits.SRQDepth)
	limits.Segments = min(limits.Segments, p.limits.Segments)
	limits.ReadSegments = min(limits.ReadSegments, p.limits.ReadSegments)
	limits.MessageSize = min(limits.MessageSize, p.limits.MessageSize)
	limits.WindowSize = p.limits.WindowSize
	can.SRQ = can.SRQ && limits.SRQDepth > 0
	can.Windows = can.Windows && p.windows
	can.SendInvalidate = can.SendInvalidate && p.windows
	if p.Transport == verbs.IWARP {
		can.Atomics, can.Immediate, can.Datagrams, can.Multicast = false, false, false, false
		can.ReadNeedsRemoteWrite = true
	}
	can.InProcess, can.PinnedQueues, info.Unusable = false, true, p.unusable
}

// checkSend refuses a request that the adapter would, or would fail on.
func (q *qp) checkSend(r *verbs.SendRequest) error {
	p, info, sizes := q.id.stack.provider, &q.pd.device.claims, q.Sizes()
	size := 0
	for _, segment := range r.Segments {
		size += len(segment.Bytes)
		if r.Op == verbs.OpRead && info.Capabilities.ReadNeedsRemoteWrite && q.pd.rights[segment.Key]&verbs.RemoteWrite == 0 {
			return p.breach("a Read lands in memory without RemoteWrite: %w", verbs.ErrAccess)
		}
	}
	can := info.Capabilities
	switch {
	case len(r.Segments) > sizes.SendSegments, r.Op == verbs.OpRead && len(r.Segments) > info.Limits.ReadSegments:
		return p.breach("a request with opcode %d has too many segments, %d: %w", r.Op, len(r.Segments), syscall.EINVAL)
	case r.Flags&verbs.Inline != 0 && size > sizes.Inline:
		return p.breach("%d bytes are inline, of at most %d: %w", size, sizes.Inline, syscall.EINVAL)
	case size > info.Limits.MessageSize:
		return p.breach("a request has %d bytes, of at most %d: %w", size, info.Limits.MessageSize, syscall.EINVAL)
	case p.profile.Transport == verbs.IWARP && r.Key == 0 && (r.Op == verbs.OpRead || r.Op == verbs.OpWrite):
		return p.breach("opcode %d names STag 0, which an adapter may treat specially: %w", r.Op, verbs.ErrAccess)
	case r.Op == verbs.OpBind && r.Bind != nil && info.Limits.WindowSize > 0 && r.Bind.Length > info.Limits.WindowSize:
		return p.breach("a window covers %d bytes, of at most %d: %w", r.Bind.Length, info.Limits.WindowSize, errors.ErrUnsupported)
	case !can.Windows && (r.Op == verbs.OpBind || r.Op == verbs.OpInvalidate || r.Op == verbs.OpSendInvalidate),
		!can.Atomics && (r.Op == verbs.OpFetchAdd || r.Op == verbs.OpCompareSwap),
		!can.Immediate && (r.Op == verbs.OpSendImmediate || r.Op == verbs.OpWriteImmediate):
		return p.breach("the device has no opcode %d: %w", r.Op, errors.ErrUnsupported)
	}
	return nil
}

// checkPosted makes a breach of a queue that overflowed.
func (p *Provider) checkPosted(n int, err error) (int, error) {
	if p.profile != nil && errors.Is(err, verbs.ErrQueueFull) {
		err = p.breach("a queue overflowed: %w", err)
	}
	return n, err
}
