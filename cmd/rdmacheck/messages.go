package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/hostcheck"
)

// messageSizes lie on each side of every size at which a message changes its way:
// inline, one packet, one buffer, several buffers, and fetched by Read.
func messageSizes(mtu, largest int) []int {
	sizes := []int{0, 1, largest}
	for _, edge := range []int{64, 256, mtu, 4 << 10, 16 << 10, 64 << 10, 1 << 20, 8 << 20} {
		// Headers take some of the room.
		sizes = append(sizes, edge-32, edge-1, edge, edge+1)
	}
	slices.Sort(sizes)
	return slices.DeleteFunc(slices.Compact(sizes), func(size int) bool { return size < 0 || size > largest })
}

func (c *client) checkMessages(ctx context.Context) (string, error) {
	l, err := c.dial(ctx, serviceEcho, nil)
	if err != nil {
		return "", err
	}
	defer l.drop()
	largest := l.Info().MaxMessageSize
	if c.quick {
		largest = min(largest, 1<<20)
	}
	sizes := messageSizes(l.Info().MTU, largest)
	noise := pattern(largest+len(sizes), rand.Uint64())
	for i, size := range sizes {
		err := l.echo(ctx, noise[i:][:size])
		if err != nil {
			return "", fmt.Errorf("a message of %d bytes, after %d smaller ones had passed: %w", size, i, err)
		}
	}
	// Sent all at once, they must keep their order although they go by different ways.
	burst := slices.DeleteFunc(slices.Clone(sizes), func(size int) bool { return size > 128<<10 })
	rand.Shuffle(len(burst), func(i, j int) { burst[i], burst[j] = burst[j], burst[i] })
	for i, size := range burst {
		err := l.Send(noise[i:][:size])
		if err != nil {
			return "", err
		}
	}
	for i, size := range burst {
		err := l.expect(ctx, noise[i:][:size])
		if err != nil {
			return "", fmt.Errorf("message %d of a burst, of %d bytes: %w", i+1, size, err)
		}
	}
	return fmt.Sprintf("%d sizes from 0 B to %s, and a mixed burst in order", len(sizes), hostcheck.Size(uint64(largest))), l.close(ctx)
}
