package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/hostcheck"
)

// sharedSize is the size of the client's memory that the server Reads and Writes,
// and of a window.
const sharedSize = 64 << 10

// memory is what the checks of one-sided operations use.
type memory struct {
	// local has the fewest rights that our Reads need, and shared is open to the server.
	local, shared *conn.Region
	// scratch names the server's memory to us, and offered names shared to the server.
	scratch, offered conn.Descriptor
}

func (m *memory) close() {
	for _, region := range []*conn.Region{m.local, m.shared} {
		if region != nil {
			_ = region.Close()
		}
	}
}

// register makes the memory at both ends, unless it is there already.
func (c *client) register(ctx context.Context) (_ *memory, err error) {
	if c.memory != nil {
		return c.memory, nil
	}
	m, l := new(memory), c.control
	c.memory = m
	m.local, err = conn.Register(make([]byte, scratchSize), sinkAccess(l.Conn))
	if err != nil {
		return nil, err
	}
	m.shared, err = conn.Register(make([]byte, sharedSize), sharedAccess(l.Conn))
	if err != nil {
		return nil, err
	}
	err = c.await(ctx, 0, func(ctx context.Context) (err error) {
		m.offered, err = l.Describe(ctx, m.shared.All())
		return err
	})
	if err != nil {
		return nil, err
	}
	a, err := l.call(ctx, request{Op: opScratch, Size: scratchSize})
	m.scratch = a.Memory
	return m, err
}

// span is a range of the scratch memory.
type span struct{ offset, length int }

// spans lie on each side of the sizes at which a device changes its method, at
// offsets that are not aligned. The last is the whole memory.
func (c *client) spans() []span {
	mtu := c.control.Info().MTU
	return []span{{0, 1}, {3, 61}, {509, mtu}, {4093, mtu + 1}, {20011, 64<<10 + 1}, {0, scratchSize}}
}

// pieces gives a span of a region as up to three slices, to try gathering and scattering.
func pieces(r *conn.Region, s span) []conn.Slice {
	third := s.length / 3
	if third == 0 {
		return []conn.Slice{r.Slice(s.offset, s.length)}
	}
	return []conn.Slice{r.Slice(s.offset, third), r.Slice(s.offset+third, third), r.Slice(s.offset+2*third, s.length-2*third)}
}

// refill has the server fill its scratch memory anew, and returns a copy.
func refill(ctx context.Context, l *clientConn, size int) ([]byte, error) {
	seed := rand.Uint64()
	_, err := l.call(ctx, request{Op: opFill, Seed: seed})
	return pattern(size, seed), err
}

// verify wants the server's scratch memory to be want, in every byte.
func verify(ctx context.Context, l *clientConn, want []byte) error {
	a, err := l.call(ctx, request{Op: opDigest})
	if err == nil && a.Digest != digest(want) {
		return fmt.Errorf("%w: the server's memory has another checksum", errCorrupt)
	}
	return err
}

// write Writes each span to the server's size bytes, and checks that nothing else changed.
func write(ctx context.Context, l *clientConn, from *conn.Region, to conn.Descriptor, size int, spans ...span) error {
	want, err := refill(ctx, l, size)
	if err != nil {
		return err
	}
	for _, s := range spans {
		copy(want[s.offset:], fill(from.Slice(s.offset, s.length).Bytes(), rand.Uint64()))
		err := l.do(ctx, conn.Op{Kind: conn.OpWrite, Local: pieces(from, s), Remote: to, Offset: uint64(s.offset)})
		if err == nil {
			err = verify(ctx, l, want)
		}
		if err != nil {
			return fmt.Errorf("a Write of %d bytes: %w", s.length, err)
		}
	}
	return nil
}

// read Reads each span of the server's size bytes, and checks that nothing else changed.
func read(ctx context.Context, l *clientConn, into *conn.Region, from conn.Descriptor, size int, spans ...span) error {
	source, err := refill(ctx, l, size)
	if err != nil {
		return err
	}
	for _, s := range spans {
		clear(into.Bytes())
		want := make([]byte, len(into.Bytes()))
		copy(want[s.offset:], source[s.offset:][:s.length])
		err := l.do(ctx, conn.Op{Kind: conn.OpRead, Local: pieces(into, s), Remote: from, Offset: uint64(s.offset)})
		if err == nil {
			err = compare(into.Bytes(), want)
		}
		if err != nil {
			return fmt.Errorf("a Read of %d bytes: %w", s.length, err)
		}
	}
	return nil
}

// beWritten has the server Write to mem, which it knows as d.
func beWritten(ctx context.Context, l *clientConn, mem []byte, d conn.Descriptor) error {
	source, err := refill(ctx, l, len(mem))
	if err == nil {
		_, err = l.call(ctx, request{Op: opWrite, Memory: d})
	}
	if err == nil {
		err = compare(mem, source)
	}
	return wrap("the server's Write", err)
}

// beRead has the server Read mem, which it knows as d.
func beRead(ctx context.Context, l *clientConn, mem []byte, d conn.Descriptor) error {
	want, err := refill(ctx, l, scratchSize)
	if err == nil {
		copy(want, fill(mem, rand.Uint64()))
		_, err = l.call(ctx, request{Op: opRead, Memory: d})
	}
	if err == nil {
		err = verify(ctx, l, want)
	}
	return wrap("the server's Read", err)
}

func wrap(what string, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

func oneSidedDetail() string {
	return fmt.Sprintf("1 B to %s from here, and %s from the server", hostcheck.Size(scratchSize), hostcheck.Size(sharedSize))
}

func (c *client) checkWrite(ctx context.Context) (string, error) {
	m, err := c.register(ctx)
	if err == nil {
		err = write(ctx, c.control, m.local, m.scratch, scratchSize, c.spans()...)
	}
	if err == nil {
		err = beWritten(ctx, c.control, m.shared.Bytes(), m.offered)
	}
	return oneSidedDetail(), err
}

func (c *client) checkRead(ctx context.Context) (string, error) {
	m, err := c.register(ctx)
	if err == nil {
		err = read(ctx, c.control, m.local, m.scratch, scratchSize, c.spans()...)
	}
	if err == nil {
		err = beRead(ctx, c.control, m.shared.Bytes(), m.offered)
	}
	return oneSidedDetail(), err
}

func (c *client) checkAtomics(ctx context.Context) (string, error) {
	if !c.local.Atomics || !c.remote.Atomics {
		return "", c.unclaimed(c.local.Atomics, c.remote.Atomics)
	}
	m, err := c.register(ctx)
	if err != nil {
		return "", err
	}
	// Zero is the same in either byte order, and the rest is seen only through atomics.
	const offset, first, second = 64, 0x0102030405060708, 0xfffffffffffffffe
	old := m.local.Slice(0, 8)
	clear(old.Bytes())
	err = c.control.do(ctx, conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{old}, Remote: m.scratch, Offset: offset})
	if err != nil {
		return "", err
	}
	for _, step := range []struct {
		name                   string
		kind                   conn.OpKind
		operand, compare, want uint64
	}{
		{"fetch-and-add", conn.OpFetchAdd, first, 0, 0},
		{"compare-and-swap that must not swap", conn.OpCompareSwap, second, first + 1, first},
		{"compare-and-swap", conn.OpCompareSwap, second, first, first},
		{"fetch-and-add that wraps", conn.OpFetchAdd, 5, 0, second},
		{"last fetch-and-add", conn.OpFetchAdd, 0, 0, 3},
	} {
		binary.NativeEndian.PutUint64(old.Bytes(), ^step.want)
		err := c.control.do(ctx, conn.Op{Kind: step.kind, Local: []conn.Slice{old}, Remote: m.scratch, Offset: offset, Operand: step.operand, Compare: step.compare})
		if err != nil {
			return "", wrap("the "+step.name, err)
		}
		got := binary.NativeEndian.Uint64(old.Bytes())
		if got != step.want {
			return "", fmt.Errorf("%w: the %s found %#x in place of %#x", errCorrupt, step.name, got, step.want)
		}
	}
	return "fetch-and-add and compare-and-swap", nil
}

// unclaimed skips a check of what a device does not have.
func (c *client) unclaimed(here, there bool) error {
	switch {
	case here:
		return &verdict{status: statusSkip, detail: "the server's device has none"}
	case there:
		return &verdict{status: statusSkip, detail: "this host's device has none"}
	}
	return &verdict{status: statusSkip, detail: "neither device has them"}
}
