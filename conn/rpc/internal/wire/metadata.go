package wire

import (
	"encoding/binary"
	"fmt"
	"math"
)

// Limits of one block of metadata.
const (
	MaxMetadata = math.MaxUint16
	MaxValues   = 1024
)

// Metadata maps keys to their values, in order. Both may hold any bytes.
type Metadata map[string][]string

// Size returns the encoded size, or an error if that is over a limit.
func (m Metadata) Size() (size int, err error) {
	count := 0
	for key, values := range m {
		for _, value := range values {
			size += 2 + len(key) + 2 + len(value)
		}
		count += len(values)
	}
	if size > MaxMetadata || count > MaxValues {
		return 0, fmt.Errorf("the metadata has %d values in %d bytes, and the limits are %d and %d", count, size, MaxValues, MaxMetadata)
	}
	return size, nil
}

// Append is for metadata whose Size has been checked.
func (m Metadata) Append(b []byte) []byte {
	start := len(b)
	b = append(b, 0, 0)
	for key, values := range m {
		for _, value := range values {
			b = appendString(appendString(b, key), value)
		}
	}
	binary.BigEndian.PutUint16(b[start:], uint16(len(b)-start-2))
	return b
}

func appendString(b []byte, s string) []byte {
	return append(binary.BigEndian.AppendUint16(b, uint16(len(s))), s...)
}

// cut splits off the bytes that follow a 2-byte length.
func cut[T string | []byte](b T) (field, rest T, ok bool) {
	if len(b) < 2 {
		return field, rest, false
	}
	end := 2 + int(b[0])<<8 + int(b[1])
	if len(b) < end {
		return field, rest, false
	}
	return b[2:end], b[end:], true
}

// ParseMetadata reads a block, which is all of a Hello, a Header or a
// Trailer. The map is never nil, and does not refer to b.
func ParseMetadata(b []byte) (m Metadata, rest []byte, err error) {
	block, rest, ok := cut(b)
	if !ok {
		return nil, nil, errShort
	}
	m = make(Metadata)
	for text, count := string(block), 1; text != ""; count++ {
		var key, value string
		key, text, ok = cut(text)
		if ok {
			value, text, ok = cut(text)
		}
		switch {
		case !ok:
			return nil, nil, errShort
		case count > MaxValues:
			return nil, nil, fmt.Errorf("metadata has more than %d values", MaxValues)
		}
		m[key] = append(m[key], value)
	}
	return m, rest, nil
}
