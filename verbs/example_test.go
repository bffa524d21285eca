package verbs_test

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// The errors of a connection wrap these types, on every provider.
func Example() {
	var err error = &verbs.CMError{Event: verbs.EventRejected, Status: verbs.RejectNoListener}
	fmt.Println(err, errors.Is(err, syscall.ECONNREFUSED))

	err = &verbs.CompletionError{Status: verbs.StatusRemoteAccess, Vendor: 0x88}
	fmt.Println(err, errors.Is(err, verbs.ErrAccess))
	// Output:
	// REJECTED, status 8: no listener on that port true
	// work request failed: remote access error (status 10, vendor code 0x88) true
}
