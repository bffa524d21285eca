package wire

import (
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"math"
	"time"
)

// ConnectionID names a resumable connection at its listener. It is no secret.
type ConnectionID [8]byte

// Token proves that a hello comes from the dialler of a resumable connection.
type Token [16]byte

// Equal compares in constant time.
func (t Token) Equal(other []byte) bool { return subtle.ConstantTimeCompare(t[:], other) == 1 }

// The epochs that number no link.
const (
	// AbortEpoch is that of a hello which ends the connection.
	AbortEpoch = math.MaxUint32 - 1
	// ClosedEpoch is that of the token in a refusal with the cause Closed.
	ClosedEpoch = math.MaxUint32
)

// Ticket is what a welcome gives the dialler, and what a resuming hello presents.
type Ticket struct {
	ID    ConnectionID
	Token Token
	// Epoch numbers the hellos of a connection. A welcome has zero.
	Epoch uint32
}

const ticketSize = 8 + 16 + 4

func (t *Ticket) appendTo(b []byte) []byte {
	return binary.BigEndian.AppendUint32(append(append(b, t.ID[:]...), t.Token[:]...), t.Epoch)
}

func parseTicket(b []byte) (*Ticket, error) {
	if len(b) < ticketSize {
		return nil, errors.New("the peer's handshake has no room for its ticket")
	}
	return &Ticket{ConnectionID(b), Token(b[8:]), binary.BigEndian.Uint32(b[24:])}, nil
}

// Trailer ends the body of each control frame on a resumable connection.
type Trailer struct {
	// Received counts the data frames that the sender has taken, on all links.
	Received uint32
	// Timeout is how long it waits for a sign of its peer.
	Timeout time.Duration
	// Clock is its time in milliseconds. With HasEcho, Echo is the last Clock that it
	// got, plus the time since.
	Clock, Echo uint32
	HasEcho     bool
	// Ended means that it has both sent and received FinAck.
	Ended bool
	// Last means that it will take no other link.
	Last bool
	// Resting means that it is idle, and that its Timeout is long for that reason.
	Resting bool
}

const (
	// TrailerSize is the length of a Trailer.
	TrailerSize = 16
	trailerTag  = 2
	timeoutUnit = 10 * time.Millisecond
	// MaxTimeout is the longest Trailer.Timeout.
	MaxTimeout = 10 * time.Minute

	trailerEcho    = 1 << 0
	trailerEnded   = 1 << 1
	trailerLast    = 1 << 3
	trailerResting = 1 << 4
)

// Append encodes the trailer.
func (t Trailer) Append(b []byte) []byte {
	b = append(b, trailerTag, bit(t.HasEcho, trailerEcho)|bit(t.Ended, trailerEnded)|bit(t.Last, trailerLast)|bit(t.Resting, trailerResting))
	b = binary.BigEndian.AppendUint16(b, uint16(min(t.Timeout, MaxTimeout)/timeoutUnit))
	b = binary.BigEndian.AppendUint32(b, t.Received)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, t.Clock), t.Echo)
}

// ParseTrailer decodes the end of a control frame's body.
func ParseTrailer(body []byte) (Trailer, error) {
	if len(body) < TrailerSize || body[len(body)-TrailerSize] != trailerTag {
		return Trailer{}, errors.New("a control frame of a resumable connection has no trailer")
	}
	b := body[len(body)-TrailerSize:]
	return Trailer{
		HasEcho: b[1]&trailerEcho != 0, Ended: b[1]&trailerEnded != 0,
		Last: b[1]&trailerLast != 0, Resting: b[1]&trailerResting != 0,
		Timeout:  min(time.Duration(binary.BigEndian.Uint16(b[2:]))*timeoutUnit, MaxTimeout),
		Received: binary.BigEndian.Uint32(b[4:]), Clock: binary.BigEndian.Uint32(b[8:]), Echo: binary.BigEndian.Uint32(b[12:]),
	}, nil
}
