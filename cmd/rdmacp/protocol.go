//go:build linux

package main

import (
	"bytes"
	"encoding/binary"
	"encoding/gob"
	"errors"
	"hash/crc32"
)

// A request is the name of a region, which the server makes when a client opens it, for
// that client alone. The client reads it with the name as its notice, which frees it.
//
//	CLIENT/list/NAME    the manifest of NAME, or of all that is served
//	CLIENT/tree/NAME    the same with each file's extents; later requests refer to it
//	CLIENT/data/PIECES  the bytes of some pieces of its files
//	CLIENT/sums/PIECES  the SHA-256 of each piece
//
// CLIENT is a random word, and PIECES has three varints for each piece. Every region ends
// with the CRC-32C of the rest. In the last two, the failures of single pieces come before that.
const (
	verbList = "list"
	verbTree = "tree"
	verbData = "data"
	verbSums = "sums"
)

const (
	// maxArgument keeps a request within the longest name of a region.
	maxArgument = 980
	// pieceSize is the unit in which a file is compared and fetched.
	pieceSize = 1 << 20
	// A request for data has up to maxData bytes, and one for sums about maxSummed.
	maxData   = 2 << 20
	maxSummed = 16 << 20
	// requestsInFlight keeps the links busy while both ends wait for their disks.
	requestsInFlight = 16
	maxManifest      = 1 << 30
)

// piece is a range of a file, which is named by its place in the manifest.
type piece struct {
	file           int
	offset, length int64
}

const maxPieceText = 3 * binary.MaxVarintLen64

func (p piece) append(b []byte) []byte {
	b = binary.AppendUvarint(b, uint64(p.file))
	b = binary.AppendUvarint(b, uint64(p.offset))
	return binary.AppendUvarint(b, uint64(p.length))
}

var errBadRequest = errors.New("a malformed request; are both ends the same version of rdmacp?")

// parsePieces accepts only ranges within the manifest's files.
func parsePieces(text string, m manifest) (pieces []piece, err error) {
	for r := bytes.NewReader([]byte(text)); r.Len() > 0; {
		file, fileErr := binary.ReadUvarint(r)
		offset, offsetErr := binary.ReadUvarint(r)
		length, lengthErr := binary.ReadUvarint(r)
		if errors.Join(fileErr, offsetErr, lengthErr) != nil || file >= uint64(len(m)) || !m[file].hasContent() {
			return nil, errBadRequest
		}
		size := uint64(m[file].Size)
		if offset > size || length > size-offset {
			return nil, errBadRequest
		}
		pieces = append(pieces, piece{int(file), int64(offset), int64(length)})
	}
	return pieces, nil
}

// failures says why pieces could not be read, by their places in the request.
type failures map[int]string

func appendGob[T manifest | failures](b []byte, value T) []byte {
	out := bytes.NewBuffer(b)
	// These types always encode.
	_ = gob.NewEncoder(out).Encode(value)
	return out.Bytes()
}

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errDamaged = errors.New("bytes were damaged on the way, or the server is not rdmacp")
)

func seal(b []byte) []byte { return binary.BigEndian.AppendUint32(b, crc32.Checksum(b, castagnoli)) }

func unseal(b []byte) ([]byte, error) {
	end := len(b) - crc32.Size
	if end < 0 || binary.BigEndian.Uint32(b[end:]) != crc32.Checksum(b[:end], castagnoli) {
		return nil, errDamaged
	}
	return b[:end], nil
}
