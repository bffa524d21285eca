package wire

import (
	"bytes"
	"errors"
	"fmt"
)

const (
	tag = "rpc"
	// Version is the newest that this package speaks.
	Version = 2
	// Hello is a client's private data.
	Hello = tag + string(rune(Version))
	// Welcome is a server's. A client of version 1 takes no other number in the first
	// place, and every client gets the same welcome, so the newest version follows.
	Welcome = tag + "\x01" + string(rune(Version))
)

var errNoGreeting = errors.New("the two ends do not both speak conn/rpc")

// ParseHello returns the version to speak with a client. A newer one speaks ours too.
func ParseHello(data []byte) (version uint8, err error) {
	rest, ok := bytes.CutPrefix(data, []byte(tag))
	if !ok || len(rest) == 0 || rest[0] == 0 {
		return 0, errNoGreeting
	}
	return min(rest[0], Version), nil
}

// ParseWelcome returns the version to speak with a server.
func ParseWelcome(data []byte) (version uint8, err error) {
	if _, err := ParseHello(data); err != nil {
		return 0, err
	}
	versions := data[len(tag):]
	if versions[0] > Version {
		return 0, fmt.Errorf("the server needs version %d of conn/rpc, and was offered %d", versions[0], Version)
	}
	if len(versions) == 1 {
		return versions[0], nil
	}
	return max(versions[0], min(versions[1], Version)), nil
}

// CheckVersion1 refuses a frame that only a later version has.
func (h Header) CheckVersion1() error {
	switch {
	case h.Kind > KindFatal:
		return fmt.Errorf("version 1 has no frame of kind %d", h.Kind)
	case h.Kind == KindCall && h.Flags >= hasMetadata:
		return fmt.Errorf("a call has unknown flags %#x", h.Flags)
	}
	return nil
}
