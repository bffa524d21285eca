package main

import (
	"encoding/binary"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// The methods. Getting a large value takes three steps: "get" answers with a lease
// on it, the client Reads it, and "release" confirms that the lease held
// throughout. Values never change, and an overwritten one is kept until its last
// lease ends, so a confirmed Read is never torn.
const (
	methodPut     = "put"     // key's length in a byte, key, value → nothing
	methodGet     = "get"     // key → replyValue and the value, or replyLease and a lease
	methodRelease = "release" // lease's id → nothing
	methodDelete  = "delete"  // key → nothing
	methodStats   = "stats"   // nothing → stats, as JSON
)

const (
	replyValue = iota
	replyLease
)

const (
	maxKey   = 255
	maxValue = 16 << 20
	// largeValue is the size from which a value is fetched by Read.
	largeValue = 32 << 10
)

var (
	errMalformed = &rpc.RemoteError{Code: 1, Message: "malformed request"}
	errNotFound  = &rpc.RemoteError{Code: 2, Message: "no such key"}
	errFull      = &rpc.RemoteError{Code: 3, Message: "the store is full; delete keys or raise -max-mib"}
	errBusy      = &rpc.RemoteError{Code: 4, Message: "this connection holds too many leases"}
	errLapsed    = &rpc.RemoteError{Code: 5, Message: "the lease ended before the Read did; try again"}
)

type stats struct {
	Keys int `json:"keys"`
	// Bytes also counts the old values that leases keep.
	Bytes  int `json:"bytes"`
	Leases int `json:"leases"`
}

// leaseID is random, so that one from before a reconnection names no other lease.
type leaseID [8]byte

// lease tells a client where a value stays for now.
type lease struct {
	ID     leaseID
	Memory conn.Descriptor
}

func (l lease) reply() []byte {
	b, _ := l.Memory.AppendBinary(append([]byte{replyLease}, l.ID[:]...))
	return b
}

func parseLease(b []byte) (l lease, err error) {
	if len(b) != binary.Size(l) {
		return l, fmt.Errorf("the server sent a lease of %d bytes", len(b))
	}
	if err = l.Memory.UnmarshalBinary(b[copy(l.ID[:], b):]); err == nil && l.Memory.Length > maxValue {
		err = fmt.Errorf("the server offers a value of %d bytes, and the limit is %d", l.Memory.Length, maxValue)
	}
	return l, err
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
	return string(b[1:end]), b[end:], end > 1 && len(b)-end <= maxValue
}
