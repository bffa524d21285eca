package wire

import "encoding/binary"

// Each direction of a stream starts with Window bytes of credit. A message may be
// sent while any is left, and costs its length and MessageCost.
const (
	Window      = 256 << 10
	MessageCost = 4
)

// AppendData appends one message of a stream.
func AppendData(b []byte, id uint64, message []byte) []byte {
	return append(Header{Kind: KindData, ID: id}.append(b), message...)
}

// AppendEnd appends the frame that follows a client's last message.
func AppendEnd(b []byte, id uint64) []byte { return Header{Kind: KindEnd, ID: id}.append(b) }

// AppendCredit appends the frame that gives back the cost of messages that were read.
func AppendCredit(b []byte, id uint64, credit uint32) []byte {
	return binary.BigEndian.AppendUint32(Header{Kind: KindCredit, ID: id}.append(b), credit)
}

// ParseCredit reads what follows a Credit's header.
func ParseCredit(rest []byte) (uint32, error) {
	if len(rest) < 4 {
		return 0, errShort
	}
	return binary.BigEndian.Uint32(rest), nil
}
