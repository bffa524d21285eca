//go:build !linux

package loop

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var errNotLinux = fmt.Errorf("rdmareactor needs Linux, not %s: %w", runtime.GOOS, errors.ErrUnsupported)

type poller struct{}

func (*poller) wake()                  {}
func (*poller) setTimer(time.Duration) {}

func (*Loop) start() error { return errNotLinux }

// Watch implements [verbs.Host].
func (*Loop) Watch(int, verbs.Readiness, func(verbs.Readiness)) (verbs.Watch, error) {
	return nil, errNotLinux
}
