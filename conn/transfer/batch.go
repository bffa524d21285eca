package transfer

import (
	"math"
	"slices"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Range pairs Length bytes at an offset in the local region with as many at an
// offset in the remote one.
type Range struct{ Local, Remote, Length int }

// Batch is a list of ranges that complete as one. They move in no order, so their
// destinations must not overlap.
type Batch struct {
	// Local is our memory, which belongs to the transfer until that is done. To be
	// read into, it needs conn.LocalWrite.
	Local *conn.Region
	// Ranges is copied.
	Ranges []Range
	// Notice, if not nil, goes to the server's OnNotice when every byte has landed. It
	// is copied, and has up to 4 KiB.
	Notice []byte
	// Version, if not zero, makes the batch fail with ErrReplaced unless it gets that
	// version of the region. It keeps several batches from mixing two versions. If it is
	// later than Remote.Version, the batch first asks the server for the latest.
	Version uint64
}

// plan is the ranges that a batch has yet to start, with the next one last.
type plan []Range

// newPlan checks a batch, sorts its ranges and merges those that are adjacent.
func newPlan(b Batch, write bool) (p plan, total int64, err error) {
	localSize := 0
	if b.Local != nil {
		localSize = len(b.Local.Bytes())
	}
	if len(b.Notice) > maxNotice {
		return nil, 0, invalid("a notice of %d bytes; the limit is %d", len(b.Notice), maxNotice)
	}
	sorted := make([]Range, 0, len(b.Ranges))
	for i, r := range b.Ranges {
		switch {
		case r.Length < 0 || r.Local < 0 || r.Length > localSize-r.Local:
			return nil, 0, invalid("range %d: %d bytes at offset %d are outside the local region of %d", i, r.Length, r.Local, localSize)
		case r.Remote < 0 || r.Length > math.MaxInt-r.Remote:
			return nil, 0, invalid("range %d: %d bytes at offset %d are outside the remote region", i, r.Length, r.Remote)
		case r.Length > 0:
			sorted = append(sorted, r)
		}
	}
	destination := func(r Range) int {
		if write {
			return r.Remote
		}
		return r.Local
	}
	// Offsets are not negative, so their difference cannot overflow.
	order := func(a, b Range) int { return a.Local - b.Local }
	if write {
		order = func(a, b Range) int { return a.Remote - b.Remote }
	}
	slices.SortFunc(sorted, order)
	p = sorted[:0]
	for _, r := range sorted {
		total += int64(r.Length)
		if len(p) > 0 {
			last := &p[len(p)-1]
			if destination(r) < destination(*last)+last.Length {
				return nil, 0, invalid("two ranges have the same destination, at offset %d", destination(r))
			}
			if r.Local == last.Local+last.Length && r.Remote == last.Remote+last.Length {
				last.Length += r.Length
				continue
			}
		}
		p = append(p, r)
	}
	slices.Reverse(p)
	return p, total, nil
}

// furthest returns the range that ends last in the remote region.
func furthest(ranges []Range) (last Range) {
	for _, r := range ranges {
		if r.Remote+r.Length > last.Remote+last.Length {
			last = r
		}
	}
	return last
}

// take removes the ranges of a slice of up to limit bytes. None of them needs more
// than one key. The plan must not be empty.
func (p *plan) take(limit int) (taken []Range, size int) {
	taken = make([]Range, 0, min(len(*p), maxExtents, limit/(*p)[len(*p)-1].Length+1))
	for len(*p) > 0 && len(taken) < maxExtents && size < limit {
		next := &(*p)[len(*p)-1]
		if next.Length <= limit && next.Length > limit-size {
			// It fits the next slice whole.
			break
		}
		n := min(next.Length, limit-size, keySpan-next.Remote%keySpan)
		taken, size = append(taken, Range{next.Local, next.Remote, n}), size+n
		*next = Range{next.Local + n, next.Remote + n, next.Length - n}
		if next.Length == 0 {
			*p = (*p)[:len(*p)-1]
		}
	}
	return taken, size
}

// putBack undoes take.
func (p *plan) putBack(taken []Range) {
	for _, r := range slices.Backward(taken) {
		*p = append(*p, r)
	}
}
