//go:build linux

package pool_test

import (
	"context"
	"fmt"
	"log"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func TestImpossibleSizesNameTheField(t *testing.T) {
	for field, cfg := range map[string]pool.Config{
		"BufferSize": {BufferSize: 100},
		"MaxBytes":   {MaxBytes: 4096},
		"SlabSize":   {SlabSize: -1},
	} {
		_, err := reactor.New(reactor.Config{Pool: cfg})
		if err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
}

// A pool starts with one slab, and grows to its cap as connections need it.
func Example() {
	r, err := reactor.New(reactor.Config{
		Provider: iwarp.Provider{},
		Pool:     pool.Config{BufferSize: 8 << 10, SlabSize: 2 << 20, MaxBytes: 64 << 20},
	})
	if err != nil {
		log.Panic(err)
	}
	defer r.Close()
	ln, err := conn.Listen(r, "127.0.0.1:0", conn.Config{})
	if err != nil {
		log.Panic(err)
	}
	_, dialErr := conn.Dial(context.Background(), r, ln.Addr().String(), conn.Config{})
	if dialErr != nil {
		log.Panic(dialErr)
	}
	usage, _ := r.Usage(context.Background())
	fmt.Println(usage[0].Pool.Buffers, "of", usage[0].Pool.MaxBuffers)
	// Output: 256 of 8192
}
