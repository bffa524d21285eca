package iwarp

import "github.com/rdmareactor/rdmareactor/verbs"

func sizeOf(segments []verbs.Segment) (size int) {
	for i := range segments {
		size += len(segments[i].Bytes)
	}
	return size
}

// appendRange adds to pieces the n bytes of segments that start at offset.
func appendRange(pieces [][]byte, segments []verbs.Segment, offset, n int) [][]byte {
	for i := 0; n > 0; i++ {
		b := segments[i].Bytes
		if offset < len(b) {
			piece := b[offset:min(len(b), offset+n)]
			pieces, n = append(pieces, piece), n-len(piece)
		}
		offset = max(0, offset-len(b))
	}
	return pieces
}

// gather fills dst from segments, starting at offset, and scatter does the
// reverse. They report false if the memory faults.
func gather(dst []byte, segments []verbs.Segment, offset int) bool {
	return transfer(dst, segments, offset, false)
}

func scatter(src []byte, segments []verbs.Segment, offset int) bool {
	return transfer(src, segments, offset, true)
}

func transfer(flat []byte, segments []verbs.Segment, offset int, toSegments bool) (ok bool) {
	defer func() {
		if !ok {
			swallowFault(recover())
		}
	}()
	for i := 0; len(flat) > 0; i++ {
		b := segments[i].Bytes
		switch {
		case offset >= len(b):
			offset -= len(b)
		case toSegments:
			flat, offset = flat[copy(b[offset:], flat):], 0
		default:
			flat, offset = flat[copy(flat, b[offset:]):], 0
		}
	}
	return true
}

// swallowFault resumes any panic but that of touching unmapped memory, which
// is what a truncated file mapping becomes.
func swallowFault(panicked any) {
	_, isFault := panicked.(interface{ Addr() uintptr })
	if !isFault {
		panic(panicked)
	}
}
