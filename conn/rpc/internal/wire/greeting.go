package wire

import (
	"bytes"
	"errors"
	"fmt"
)

const (
	tag     = "rpc"
	version = 1
	// Greeting is the private data of both sides.
	Greeting = tag + string(rune(version))
)

var errNoGreeting = errors.New("the two ends do not both speak conn/rpc")

// CheckHello accepts a client of any version, since a newer one speaks ours too.
func CheckHello(data []byte) error {
	if versionOf(data) == 0 {
		return errNoGreeting
	}
	return nil
}

// CheckWelcome accepts a server that chose a version which we offered.
func CheckWelcome(data []byte) error {
	if chosen := versionOf(data); chosen > version {
		return fmt.Errorf("the server chose version %d of conn/rpc, and was offered %d", chosen, version)
	}
	return CheckHello(data)
}

// versionOf returns 0 for what is no greeting.
func versionOf(data []byte) byte {
	if rest, ok := bytes.CutPrefix(data, []byte(tag)); ok && len(rest) > 0 {
		return rest[0]
	}
	return 0
}
