package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"

	"github.com/rdmareactor/rdmareactor/conn"
)

// A client begins each connection with a hello, and the server answers with its
// greeting. On RDMA they are the handshake's private data, and on TCP the first
// bytes.
const (
	magic     = "rdmack"
	version   = 1
	greeting  = magic + string(rune(version))
	helloSize = len(greeting) + 1 + 8
)

// Limits on what either end takes from the other.
const (
	maxRequest = 1 << 10
	maxReply   = 256 << 10
	// maxHostRows keeps a host's description within maxReply.
	maxHostRows = 100
	maxPing     = 1 << 10
	scratchSize = 1 << 20
)

// service is what the server does with a connection.
type service byte

const (
	// serviceControl answers each request with a reply, both in JSON. On TCP it
	// sends one reply with the endpoint, the host and the port.
	serviceControl service = 'c'
	// serviceEcho sends everything back.
	serviceEcho service = 'e'
	// servicePing is serviceEcho for small messages, and so for many connections.
	servicePing service = 'p'
	// serviceDiscard counts bytes. It sends the count, in 8 bytes, after an empty
	// message or the end of a TCP stream.
	serviceDiscard service = 'd'
)

type hello struct {
	service service
	// id lets a request name this connection.
	id uint64
}

var errNotRdmacheck = errors.New("the peer is not rdmacheck")

func (h hello) encode() []byte {
	return binary.BigEndian.AppendUint64(append([]byte(greeting), byte(h.service)), h.id)
}

func checkGreeting(b []byte) error {
	switch {
	case len(b) < len(greeting) || !bytes.HasPrefix(b, []byte(magic)):
		return errNotRdmacheck
	case b[len(magic)] != version:
		return fmt.Errorf("rdmacheck's protocol %d met %d; use one release at both ends", version, b[len(magic)])
	}
	return nil
}

func parseHello(b []byte) (hello, error) {
	err := checkGreeting(b)
	if err != nil {
		return hello{}, err
	}
	if len(b) != helloSize {
		return hello{}, errNotRdmacheck
	}
	h := hello{service(b[len(greeting)]), binary.BigEndian.Uint64(b[len(greeting)+1:])}
	switch h.service {
	case serviceControl, serviceEcho, servicePing, serviceDiscard:
		return h, nil
	default:
		return h, fmt.Errorf("unknown service %q", h.service)
	}
}

// operation is what a request asks for. The comments give the fields that it uses.
type operation string

const (
	opEndpoint operation = "endpoint" // → Endpoint, in a reply that fits one packet
	opHost     operation = "host"     // → Host
	opCounters operation = "counters" // → Counters of the port
	opScratch  operation = "scratch"  // Size, Private → Memory, unless it is private
	opFill     operation = "fill"     // Seed: fill the scratch memory with its pattern
	opDigest   operation = "digest"   // → Digest of the scratch memory
	opRead     operation = "read"     // Memory: Read it into the start of the scratch memory
	opWrite    operation = "write"    // Memory: Write the start of the scratch memory to it
	opLend     operation = "lend"     // → Memory, a window on the scratch memory
	opRevoke   operation = "revoke"   // revoke the window
	opRevoked  operation = "revoked"  // answer when the client has invalidated the window
	opWatch    operation = "watch"    // ID: remember that connection
	opEnded    operation = "ended"    // answer when it has ended → Failure, empty if it was clean
)

type request struct {
	Op      operation
	Size    int             `json:",omitzero"`
	Private bool            `json:",omitzero"`
	Seed    uint64          `json:",omitzero"`
	ID      uint64          `json:",omitzero"`
	Memory  conn.Descriptor `json:",omitzero"`
}

type reply struct {
	// Error is why the request failed, and Advice what to change on the server.
	Error    string          `json:",omitzero"`
	Advice   string          `json:",omitzero"`
	Endpoint endpoint        `json:",omitzero"`
	Host     []row           `json:",omitzero"`
	Port     uint16          `json:",omitzero"`
	Memory   conn.Descriptor `json:",omitzero"`
	Digest   uint32          `json:",omitzero"`
	Failure  string          `json:",omitzero"`
	Counters counters        `json:",omitzero"`
}

// fill writes the bytes that belong to a seed, which are the same on every machine.
func fill(b []byte, seed uint64) []byte {
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], seed)
	_, _ = rand.NewChaCha8(key).Read(b)
	return b
}

func pattern(size int, seed uint64) []byte { return fill(make([]byte, size), seed) }

func digest(b []byte) uint32 { return crc32.ChecksumIEEE(b) }

var errCorrupt = errors.New("the bytes arrived changed")

// compare says where got first differs from want.
func compare(got, want []byte) error {
	if len(got) != len(want) {
		return fmt.Errorf("%w: there are %d in place of %d", errCorrupt, len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%w: byte %d is %#02x in place of %#02x", errCorrupt, at, got[at], want[at])
}
