package iwarp

import (
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// frameOverhead is the most that an FPDU adds to its payload.
const frameOverhead = rdmap.UntaggedSize + mpa.MaxTrailer

// batch is the FPDUs of one write. Headers and small payloads lie in scratch,
// and large payloads stay where they are.
type batch struct {
	scratch []byte
	// pieces covers scratch up to cut.
	pieces [][]byte
	cut    int
	frames []frame
	// request is room to encode a Read Request.
	request [rdmap.ReadRequestSize]byte

	size, limit int
	// A CRC is taken over a copy, since the source of a Read can change under it.
	crc, copyAll bool
}

// frame notes where an FPDU ends, and where its connection then stands.
type frame struct {
	end   int
	work  *work
	after cursor
}

func (b *batch) reset(limit int, crc, copyAll bool) {
	clear(b.pieces)
	b.scratch, b.pieces, b.frames = b.scratch[:0], b.pieces[:0], b.frames[:0]
	b.cut, b.size, b.limit, b.crc, b.copyAll = 0, 0, limit, crc, copyAll || crc
}

func (b *batch) copies(payload int) bool {
	return payload <= copyLimit || b.size+payload <= shortWrite || b.copyAll
}

func (b *batch) fits(payload int) bool {
	room := cap(b.scratch) - len(b.scratch) - frameOverhead
	switch {
	case b.size+payload+frameOverhead > b.limit:
		return false
	case b.copies(payload):
		return payload <= room
	default:
		return room >= 0 && len(b.pieces)+maxSegments+2 <= sock.MaxPieces
	}
}

// add appends an FPDU that fits, with its payload from offset in source. It
// reports false, and adds nothing, if that memory faults.
func (b *batch) add(h *rdmap.Header, source []verbs.Segment, offset int) bool {
	start := len(b.scratch)
	out := h.Append(b.scratch)
	if b.copies(h.Payload) {
		header := len(out)
		out = out[:header+h.Payload]
		if !gather(out[header:], source, offset) {
			return false
		}
		out = mpa.Finish(out, start, b.crc)
	} else {
		b.pieces = appendRange(append(b.pieces, out[b.cut:]), source, offset, h.Payload)
		b.cut = len(out)
		out = out[:b.cut+mpa.TrailerSize(h.Payload)]
		clear(out[b.cut:])
		b.size += h.Payload
	}
	b.size += len(out) - start
	b.scratch = b.scratch[:len(out)]
	return true
}

// finish returns the pieces to write.
func (b *batch) finish() [][]byte {
	b.pieces = append(b.pieces, b.scratch[b.cut:])
	return b.pieces
}

// extract fills dst from the finished batch, starting at offset. It reports
// false if that memory faults.
func (b *batch) extract(dst []byte, offset int) bool {
	for _, piece := range b.pieces {
		n := min(len(dst), len(piece)-offset)
		if n > 0 {
			if !gather(dst[:n], []verbs.Segment{{Bytes: piece}}, offset) {
				return false
			}
			dst = dst[n:]
		}
		offset = max(0, offset-len(piece))
	}
	return true
}
