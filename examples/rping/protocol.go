package main

import (
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/rdmareactor/rdmareactor/conn"
)

// One ping, in lock step:
//
//	client                          server
//	advertises its source   ──▶
//	                        ◀──     Reads it, and sends a go-ahead
//	advertises its sink     ──▶
//	                        ◀──     Writes the text, and sends a go-ahead
//
// Every message has 16 bytes. An advertisement is an address (8), a key (4) and a
// length (4), big-endian; what a go-ahead holds does not matter.
const messageSize = 16

// Sizes of a ping, as the stock program has them.
const (
	minSize     = 23
	defaultSize = 64
	maxSize     = 65535
)

func advertisement(d conn.Descriptor) []byte {
	b := binary.BigEndian.AppendUint64(make([]byte, 0, messageSize), d.Addr)
	b = binary.BigEndian.AppendUint32(b, d.Key)
	return binary.BigEndian.AppendUint32(b, uint32(d.Length))
}

func advertised(m [messageSize]byte) conn.Descriptor {
	return conn.Descriptor{
		Addr:   binary.BigEndian.Uint64(m[:]),
		Key:    binary.BigEndian.Uint32(m[8:]),
		Length: uint64(binary.BigEndian.Uint32(m[12:])),
	}
}

// compose fills text with ping n: its number, the characters from A to z in a
// cycle that each ping starts one further on, and a NUL.
func compose(text []byte, n uint64) {
	const cycle = 'z' - 'A' + 1
	rest := text[copy(text, fmt.Sprintf("rdma-ping-%d: ", n)):]
	for i := range rest {
		rest[i] = 'A' + byte((n+uint64(i))%cycle)
	}
	text[len(text)-1] = 0
}

// validate compares texts of the same length.
func validate(got, want []byte) error {
	for i := range want {
		if got[i] != want[i] {
			return fmt.Errorf("data mismatch: byte %d of %d is %#02x, not %#02x", i, len(want), got[i], want[i])
		}
	}
	return nil
}

// printable returns text up to its NUL, with nothing that a terminal would obey.
func printable(text []byte) string {
	var b strings.Builder
	for _, c := range text {
		switch {
		case c == 0:
			return b.String()
		case c < ' ' || c > '~':
			fmt.Fprintf(&b, `\x%02x`, c)
		default:
			b.WriteByte(c)
		}
	}
	return b.String()
}
