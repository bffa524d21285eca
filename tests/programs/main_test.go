//go:build linux

package programs

import (
	"flag"
	"log"
	"strconv"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
)

func TestMain(m *testing.M) {
	// The tests mostly wait for their programs, but the guest has no processor to spare.
	err := flag.Set("test.parallel", strconv.Itoa(bed.Scale(6, 1)))
	if err != nil {
		log.Fatal(err)
	}
	m.Run()
}
