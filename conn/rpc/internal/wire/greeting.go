package wire

import (
	"bytes"
	"errors"
	"fmt"
)

const (
	tag     = "rpc"
	version = 2
	// Hello is a client's private data.
	Hello = tag + string(rune(version))
	// Welcome is a server's, whose last byte is the version.
	Welcome = tag + "\x01" + string(rune(version))
)

var errNoGreeting = errors.New("the two ends do not both speak conn/rpc")

// CheckHello refuses a client that is too old. A newer one speaks our version too.
func CheckHello(data []byte) error {
	rest, ok := bytes.CutPrefix(data, []byte(tag))
	switch {
	case !ok || len(rest) == 0:
		return errNoGreeting
	case rest[0] < version:
		return fmt.Errorf("the client speaks version %d of conn/rpc, and the server version %d", rest[0], version)
	}
	return nil
}

// CheckWelcome refuses a server that does not speak our version.
func CheckWelcome(data []byte) error {
	versions, ok := bytes.CutPrefix(data, []byte(tag))
	if !ok || len(versions) == 0 {
		return errNoGreeting
	}
	oldest, newest := versions[0], versions[min(1, len(versions)-1)]
	if oldest > version || newest < version {
		return fmt.Errorf("the server speaks version %d of conn/rpc, and the client version %d", newest, version)
	}
	return nil
}
