package pairing

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// The bytes are laid out in docs/protocol.md.
const (
	magic   = "RxPr"
	version = 1

	headerSize = 3
	maxBody    = 1024
	// maxAddresses is how many of its addresses a host uses.
	maxAddresses = 32
	// maxProbes is how many paths one dial tries.
	maxProbes = 16

	minMTU, maxMTU = 256, 4096
	// QP numbers and sequence numbers have 24 bits, and the first two QPs manage the fabric.
	maxNumber, firstQP = 1<<24 - 1, 2
	firstMulticastLID  = 0xc000
	maxRetries         = 7
	maxACKTimeout      = 31
)

var errMalformed = errors.New("the peer's pairing message is malformed")

// IsOffer reports whether a request's private data offers to pair.
func IsOffer(data []byte) bool { return bytes.HasPrefix(data, []byte(magic)) }

// offer follows the magic, and holds the address of the dialler's socket.
type offer struct {
	Version uint8
	Addr    [16]byte
	Port    uint16
}

func encodeOffer(local netip.AddrPort) []byte {
	return appendFields([]byte(magic), offer{version, local.Addr().As16(), local.Port()})
}

func parseOffer(data []byte) (netip.AddrPort, error) {
	data, ok := bytes.CutPrefix(data, []byte(magic))
	if ok && len(data) > 0 && data[0] != version {
		return netip.AddrPort{}, fmt.Errorf("the dialler pairs by version %d of the protocol, and the listener by version %d", data[0], version)
	}
	o, _, err := parseFields[offer](data)
	if !ok || err != nil {
		return netip.AddrPort{}, errMalformed
	}
	return netip.AddrPortFrom(netip.AddrFrom16(o.Addr).Unmap(), o.Port), nil
}

// kind is that of a message. A listener sends the odd ones.
type kind uint8

const (
	kindAddresses kind = 1
	kindTry       kind = 2
	kindCreated   kind = 3
	kindRequest   kind = 4
	kindConnected kind = 5
	kindConfirm   kind = 6
	kindFailed    kind = 7
	kindAccept    kind = 9
	kindReject    kind = 11
	kindDecline   kind = 13
)

type nonce [16]byte

type address struct {
	Kind            verbs.AddressKind
	NeedsGID        bool
	Port            uint8
	MTU, Speed, LID uint16
	GID             [16]byte
}

// queuePair names a QP and the sequence number of its first packet.
type queuePair struct{ Number, PSN uint32 }

// try asks for a probe from one of the dialler's addresses to one of the listener's, whose
// index is To. Probes are numbered by the dialler.
type try struct {
	Probe, To, Class uint8
	MTU              uint16
	From             address
	QP               queuePair
	Nonce            nonce
}

// progress is the body of kindCreated, kindConnected and kindFailed.
type progress struct {
	Probe uint8
	QP    queuePair
}

// terms is one side's half of the connection itself. Its private data follows it.
type terms struct {
	QP                                 queuePair
	InitiatorDepth, ResponderResources uint8
	RetryCount, RNRRetryCount          uint8
}

// request asks for a connection on a probe's path. Secret has come by that path alone.
type request struct {
	Probe, ACKTimeout uint8
	Pair, Pairs       uint16
	Secret            nonce
	Terms             terms
}

type fields interface {
	offer | address | try | progress | terms | request
}

func appendFields[T fields](b []byte, value T) []byte {
	// It fails only for a type without a fixed size.
	b, _ = binary.Append(b, binary.BigEndian, value)
	return b
}

func parseFields[T fields](b []byte) (value T, rest []byte, err error) {
	n, err := binary.Decode(b, binary.BigEndian, &value)
	if err != nil {
		return value, nil, errMalformed
	}
	return value, b[n:], nil
}

func frame(k kind, body []byte) []byte {
	return append(binary.BigEndian.AppendUint16([]byte{byte(k)}, uint16(len(body))), body...)
}

// nextFrame takes a message off the front of b. A kind of zero means that none is whole yet.
func nextFrame(b []byte) (k kind, body, rest []byte, err error) {
	if len(b) < headerSize {
		return 0, nil, b, nil
	}
	end := headerSize + int(binary.BigEndian.Uint16(b[1:]))
	switch {
	case b[0] == 0 || end > headerSize+maxBody:
		return 0, nil, nil, errMalformed
	case end > len(b):
		return 0, nil, b, nil
	}
	return kind(b[0]), b[headerSize:end], b[end:], nil
}

func encodeAddress(a verbs.PortAddress, port int) address {
	return address{a.Kind, a.NeedsGID, uint8(port), uint16(a.MTU), uint16(a.Speed), a.LID, a.GID.As16()}
}

// parse refuses an address that is not one port's, so that a peer cannot have us send to a group.
func (a address) parse() (verbs.PortAddress, error) {
	gid := netip.AddrFrom16(a.GID).Unmap()
	switch {
	case a.Kind < verbs.AddressInfiniBand || a.Kind > verbs.AddressRoCEv2, !validMTU(a.MTU), a.Port == 0 || a.Port > maxAddresses,
		!gid.IsGlobalUnicast() && !gid.IsLinkLocalUnicast(),
		a.Kind == verbs.AddressInfiniBand && (a.LID == 0 || a.LID >= firstMulticastLID):
		return verbs.PortAddress{}, errMalformed
	}
	return verbs.PortAddress{Port: int(a.Port), Kind: a.Kind, GID: gid, LID: a.LID, NeedsGID: a.NeedsGID, MTU: int(a.MTU), Speed: int(a.Speed)}, nil
}

func validMTU(mtu uint16) bool { return mtu >= minMTU && mtu <= maxMTU && bits.OnesCount16(mtu) == 1 }

func (q queuePair) valid() bool {
	return q.Number >= firstQP && q.Number <= maxNumber && q.PSN <= maxNumber
}

func encodeAddresses(all []verbs.PortAddress) (body []byte) {
	for i, port := range portNumbers(all) {
		body = appendFields(body, encodeAddress(all[i], port))
	}
	return body
}

func parseAddresses(body []byte) (all []verbs.PortAddress, err error) {
	for len(body) > 0 {
		var raw address
		raw, body, err = parseFields[address](body)
		if err != nil || len(all) == maxAddresses {
			return nil, errMalformed
		}
		a, err := raw.parse()
		if err != nil {
			return nil, err
		}
		all = append(all, a)
	}
	return all, nil
}

// parseTry checks a probe's path against the addresses that the listener has sent.
func parseTry(body []byte, own []verbs.PortAddress) (try, path, error) {
	t, rest, err := parseFields[try](body)
	if err != nil || len(rest) > 0 || t.Probe >= maxProbes || int(t.To) >= len(own) || !t.QP.valid() || !validMTU(t.MTU) {
		return t, path{}, errMalformed
	}
	p := path{local: own[t.To], mtu: int(t.MTU)}
	p.remote, err = t.From.parse()
	if err != nil || !mayReach(p.local, p.remote) || p.mtu > p.local.MTU {
		return t, path{}, errMalformed
	}
	return t, p, nil
}

func (t terms) valid() bool {
	return t.QP.valid() && t.RetryCount <= maxRetries && t.RNRRetryCount <= maxRetries
}
