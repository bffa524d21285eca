package wire

import (
	"bytes"
	"errors"
	"fmt"
)

const (
	tag     = "rpc"
	version = 3
	// Greeting is the private data of both ends.
	Greeting = tag + string(rune(version))
)

// CheckGreeting refuses a peer of another version. The peer is "client" or "server".
func CheckGreeting(data []byte, peer string) error {
	versions, ok := bytes.CutPrefix(data, []byte(tag))
	if !ok || len(versions) == 0 {
		return errors.New("the two ends do not both speak conn/rpc")
	}
	if versions[0] == version {
		return nil
	}
	// A server of version 2 names version 1 first.
	theirs := max(versions[0], versions[min(1, len(versions)-1)])
	return fmt.Errorf("the %s speaks version %d of conn/rpc, and its peer version %d; upgrade the older", peer, theirs, version)
}
