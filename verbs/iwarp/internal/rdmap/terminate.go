package rdmap

// Fault is the layer, type and code of a Terminate, as four, four and eight
// bits. A further bit keeps 0/0/0 apart from None.
type Fault uint32

const faulty Fault = 1 << 16

// None is the absence of a fault.
const None Fault = 0

// The faults of RFC 5040, section 4.8, and RFC 6581, section 8.
const (
	LocalFailure = faulty

	SourceSTag       = faulty | 0x0100
	SourceBounds     = faulty | 0x0101
	AccessRights     = faulty | 0x0102
	SourceStream     = faulty | 0x0103
	SourceWrap       = faulty | 0x0104
	CannotInvalidate = faulty | 0x0109

	BadVersion    = faulty | 0x0205
	BadOpcode     = faulty | 0x0206
	StreamFailure = faulty | 0x0207
	BadMessage    = faulty | 0x02FF

	SinkSTag      = faulty | 0x1100
	SinkBounds    = faulty | 0x1101
	SinkStream    = faulty | 0x1102
	SinkWrap      = faulty | 0x1103
	TaggedVersion = faulty | 0x1104

	BadQueue        = faulty | 0x1201
	NoBuffer        = faulty | 0x1202
	BadMSN          = faulty | 0x1203
	BadOffset       = faulty | 0x1204
	TooLong         = faulty | 0x1205
	UntaggedVersion = faulty | 0x1206

	BadCRC     = faulty | 0x2002
	IRDTooLow  = faulty | 0x2006
	NoMatchRTR = faulty | 0x2007
)

var reasons = map[Fault]string{
	LocalFailure:     "local failure",
	SourceSTag:       "invalid key for a Read",
	SourceBounds:     "Read out of bounds",
	AccessRights:     "the key lacks the access right",
	SourceStream:     "Read with another connection's key",
	SourceWrap:       "Read address wraps around",
	CannotInvalidate: "the key cannot be invalidated",
	faulty | 0x01FF:  "protection error",
	BadVersion:       "wrong RDMAP version",
	BadOpcode:        "unexpected opcode",
	StreamFailure:    "stream failure, such as too many Reads",
	faulty | 0x0208:  "failure of the whole device",
	faulty | 0x0209:  "the key cannot be invalidated",
	BadMessage:       "malformed message",
	faulty | 0x1000:  "local DDP failure",
	SinkSTag:         "invalid key for a Write or Read Response",
	SinkBounds:       "Write or Read Response out of bounds",
	SinkStream:       "Write with another connection's key",
	SinkWrap:         "Write address wraps around",
	TaggedVersion:    "wrong DDP version",
	BadQueue:         "wrong queue number",
	NoBuffer:         "no receive posted",
	BadMSN:           "message out of sequence",
	BadOffset:        "wrong message offset",
	TooLong:          "message longer than its receive",
	UntaggedVersion:  "wrong DDP version",
	faulty | 0x2001:  "TCP connection lost",
	BadCRC:           "CRC mismatch",
	faulty | 0x2003:  "marker and length disagree",
	faulty | 0x2004:  "malformed MPA request or reply",
	faulty | 0x2005:  "local MPA failure",
	IRDTooLow:        "too few responder resources",
	NoMatchRTR:       "no common kind of ready-to-receive message",
}

// Numbers splits the fault into its parts.
func (f Fault) Numbers() (layer, errorType, code uint8) {
	return uint8(f>>12) & 0xF, uint8(f>>8) & 0xF, uint8(f)
}

func (f Fault) String() string {
	reason, ok := reasons[f]
	if ok {
		return reason
	}
	return "unknown error"
}

// ControlSize and MaxTerminate bound the payload of OpTerminate.
const (
	ControlSize  = 4
	MaxTerminate = ControlSize + UntaggedSize + ReadRequestSize
)

const (
	hasLength      = 0x80
	hasHeader      = 0x40
	hasReadRequest = 0x20

	// Linux's siw lays out its bit fields backwards on little-endian hosts.
	siwFlags     = 0x07
	siwHasHeader = 0x02
)

// Terminate is the payload of OpTerminate.
type Terminate struct {
	Fault Fault
	// Segment is empty, or the header of the segment at fault, followed for a
	// Read by its request.
	Segment []byte
}

// Control returns the first word on the wire.
func (t Terminate) Control() [ControlSize]byte {
	control := [ControlSize]byte{byte(t.Fault >> 8), byte(t.Fault)}
	if len(t.Segment) > 0 {
		control[2] = hasLength | hasHeader
	}
	if len(t.Segment) > UntaggedSize {
		control[2] |= hasReadRequest
	}
	return control
}

// Append adds the header and the payload to b.
func (t Terminate) Append(b []byte) []byte {
	h := Header{Op: OpTerminate, Last: true, MSN: 1, Payload: ControlSize + len(t.Segment)}
	control := t.Control()
	return append(append(h.Append(b), control[:]...), t.Segment...)
}

// ParseTerminate decodes a payload of at least ControlSize bytes, in the RFC's
// form or in siw's.
func ParseTerminate(b []byte) Terminate {
	code, flags := faulty|Fault(b[1]), b[2]
	t := Terminate{Fault: code | Fault(b[0])<<8}
	swapped := code | Fault(b[0]<<4|b[0]>>4)<<8
	header := flags&hasHeader != 0
	switch {
	case flags != 0 && flags&^siwFlags == 0:
		t.Fault, header = swapped, flags&siwHasHeader != 0
	case flags == 0 && reasons[t.Fault] == "" && reasons[swapped] != "":
		t.Fault = swapped
	}
	if header {
		t.Segment = b[ControlSize:]
	}
	return t
}

// Culprit decodes the header at fault, if there is one. Its Payload is zero,
// since peers disagree on what the length means.
func (t Terminate) Culprit() (h Header, ok bool) {
	if len(t.Segment) < TaggedSize {
		return h, false
	}
	b := [UntaggedSize]byte{0xFF, 0xFF}
	n := lengthSize + copy(b[lengthSize:], t.Segment[lengthSize:])
	size := HeaderSize(b[:])
	ok = n >= size && h.Parse(b[:size]) == None
	h.Payload = 0
	return h, ok
}
