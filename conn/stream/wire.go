package stream

import (
	"bytes"
	"errors"
)

// The wire format, which docs/stream.md describes. Both sides' private data is
// the tag and a version. Then each message is the next bytes of the stream, and
// an empty one ends its direction.
const (
	tag     = "stream"
	version = 1
	// maxMessage bounds what one message adds to a read buffer.
	maxMessage = 128 << 10
)

var (
	errNotStream = errors.New("the peer is not a stream; use package stream at both ends")
	errAfterEnd  = errors.New("the peer wrote after the end of its stream")
)

func greeting() []byte { return append([]byte(tag), version) }

// versionOf returns the version in a peer's private data, or 0 if it is no greeting.
func versionOf(data []byte) byte {
	if rest, ok := bytes.CutPrefix(data, []byte(tag)); ok && len(rest) > 0 {
		return rest[0]
	}
	return 0
}
