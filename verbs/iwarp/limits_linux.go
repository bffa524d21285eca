package iwarp

import "time"

// What the device reports.
const (
	maxQueuePairs = 1 << 20
	maxQueueDepth = 1 << 16
	maxCQDepth    = 1 << 22
	maxSRQDepth   = 1 << 20
	maxSegments   = 16
	maxInline     = 512
	maxMessage    = 1<<31 - 1
	// maxReads is also the most that siw accepts.
	maxReads = 128
	// maxPrivateData is the most that siw handles in both directions.
	maxPrivateData = 251
	// mtu lets a datagram with its headers cross any IPv6 link unfragmented.
	mtu = 1024
	// maxKeys leaves most of the 24-bit key space unused, and so hard to guess.
	maxKeys = 1 << 20
)

// What a peer can make us hold, and for how long.
const (
	defaultBacklog   = 1024
	handshakeTimeout = 5 * time.Second
	lingerTimeout    = 5 * time.Second
	maxLingering     = 1024
	// keyQuarantine is how many keys must be retired before one can come back.
	keyQuarantine = 1 << 14
)

// Tuning.
const (
	// maxPayload is the largest multiple of 1 KiB in an FPDU of the size that
	// RFC 5044 allows a sender.
	maxPayload = 63 << 10
	// A payload up to copyLimit is cheaper to copy than to gather.
	copyLimit = 2 << 10
	// So is the start of a write, up to shortWrite, since that often leaves it in one piece.
	shortWrite = 8 << 10
	// A payload from directLimit on is worth a read of its own, into its place.
	directLimit = 16 << 10
	// peekSize is what is read along with such a payload: enough for the last KiB of a
	// message of 64 KiB and the next header, or for a few small messages.
	peekSize    = 1<<10 + 256
	inboxSize   = 272 << 10
	scratchSize = 128 << 10

	// turnSize is what our requests send before the peer's Reads are served, and
	// the reverse. So a run of small messages waits for one response in all.
	turnSize = 32 << 10

	// One connection's share of a turn.
	writeBudget  = 1<<20 + 64<<10
	readBudget   = 20
	acceptBudget = 32
	eventBudget  = 256

	// What a stack keeps for reuse.
	spareWork    = 1 << 15
	spareBuffers = 16
)
