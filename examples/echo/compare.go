package main

import (
	"bytes"
	"fmt"
)

// compare checks every byte of an echo, and says where it first goes wrong.
func compare(echo, sent []byte) error {
	if bytes.Equal(echo, sent) {
		return nil
	}
	if len(echo) != len(sent) {
		return fmt.Errorf("wrong echo: %d bytes came back for %d", len(echo), len(sent))
	}
	at := 0
	for echo[at] == sent[at] {
		at++
	}
	return fmt.Errorf("wrong echo: byte %d of %d is %#02x, not %#02x", at, len(sent), echo[at], sent[at])
}
