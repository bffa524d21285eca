//go:build linux

package iwarp_test

import (
	"fmt"
	"log"

	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// Naming the provider selects it even on a machine with an RDMA device.
func ExampleProvider() {
	provider := iwarp.Provider{CRC: true}
	r, err := reactor.New(reactor.Config{Provider: provider})
	if err != nil {
		log.Fatal(err)
	}
	defer r.Close()
	fmt.Println("running on", provider.Name())
	// Output: running on iwarp
}
