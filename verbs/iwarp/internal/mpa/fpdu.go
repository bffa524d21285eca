package mpa

import (
	"encoding/binary"
	"hash/crc32"
)

// An FPDU is a length field, that many bytes, padding to a multiple of four
// and a CRC field, which is there even when the CRC is off.
const (
	LengthSize = 2
	crcSize    = 4
	// MaxTrailer is the most padding and CRC.
	MaxTrailer = 3 + crcSize
	// MaxFPDU is the size of the longest FPDU.
	MaxFPDU = LengthSize + 0xFFFF + MaxTrailer
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// TrailerSize is how much follows the first n bytes of an FPDU, when they are
// its length field and its content.
func TrailerSize(n int) int { return -n&3 + crcSize }

// Size is the whole size of the FPDU whose length field starts b.
func Size(b []byte) int {
	n := LengthSize + int(binary.BigEndian.Uint16(b))
	return n + TrailerSize(n)
}

// Seal fills in the CRC field of a whole FPDU.
func Seal(fpdu []byte) {
	n := len(fpdu) - crcSize
	binary.LittleEndian.PutUint32(fpdu[n:], crc32.Checksum(fpdu[:n], castagnoli))
}

// Intact reports whether the CRC of a whole FPDU is right.
func Intact(fpdu []byte) bool {
	n := len(fpdu) - crcSize
	return binary.LittleEndian.Uint32(fpdu[n:]) == crc32.Checksum(fpdu[:n], castagnoli)
}

// Finish appends the trailer to the FPDU that starts at b[start].
func Finish(b []byte, start int, crc bool) []byte {
	var zeros [MaxTrailer]byte
	b = append(b, zeros[:TrailerSize(len(b)-start)]...)
	if crc {
		Seal(b[start:])
	}
	return b
}
