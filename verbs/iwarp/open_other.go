//go:build !linux

package iwarp

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/rdmareactor/rdmareactor/verbs"
)

func open(Provider, verbs.Host, verbs.Sink) (verbs.Stack, error) {
	return nil, fmt.Errorf("iwarp needs Linux, not %s: %w", runtime.GOOS, errors.ErrUnsupported)
}
