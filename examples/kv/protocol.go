package main

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// The methods. A large value travels beside its call: a put offers it as the call's Source,
// and a get offers a Buffer for it. Values never change, and an overwritten one is kept until
// it has been sent, so a get is never torn.
const (
	methodPut    = "put"    // key's length in a byte, key, and the value unless there is a Source → nothing
	methodGet    = "get"    // key → one of the replies below
	methodDelete = "delete" // key → nothing
	methodStats  = "stats"  // nothing → stats, as JSON
)

// The first byte of the reply to a get.
const (
	// replyValue is followed by the value.
	replyValue = iota
	// replySize is followed by the 4-byte size of the Buffer that the value needs.
	replySize
	// replyWritten means that the value is in the Buffer.
	replyWritten
)

const (
	maxKey   = 255
	maxValue = 16 << 20
	// largeValue is the size from which a value travels beside its call.
	largeValue = 32 << 10
)

var (
	errMalformed = &rpc.RemoteError{Code: 1, Message: "malformed request"}
	errNotFound  = &rpc.RemoteError{Code: 2, Message: "no such key"}
	errFull      = &rpc.RemoteError{Code: 3, Message: "the store is full; delete keys or raise -max-mib"}
)

type stats struct {
	Keys int `json:"keys"`
	// Bytes also counts the old values that are still being sent.
	Bytes int `json:"bytes"`
	// Leases counts the large values that are on their way.
	Leases int `json:"leases"`
}

func checkKey(key string) error {
	if key == "" || len(key) > maxKey {
		return fmt.Errorf("a key has 1 to %d bytes, not %d", maxKey, len(key))
	}
	return nil
}

func putRequest(key string, value []byte) []byte {
	return append(append([]byte{byte(len(key))}, key...), value...)
}

func parsePut(b []byte) (key string, value []byte, ok bool) {
	if len(b) == 0 || len(b) <= int(b[0]) {
		return "", nil, false
	}
	end := 1 + int(b[0])
	return string(b[1:end]), b[end:], end > 1 && len(b)-end < largeValue
}
