//go:build !linux

package loop

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var errNotLinux = fmt.Errorf("rdmareactor needs Linux, not %s: %w", runtime.GOOS, errors.ErrUnsupported)

type poller struct{}

func (*poller) wake()                  {}
func (*poller) setTimer(time.Duration) {}

// Guest has nothing to do where no loop runs.
type Guest struct{ guest }

func (*Guest) Delivered(bool)        {}
func (*Guest) Enter() bool           { return false }
func (*Guest) Leave()                {}
func (*Guest) Wait(sync.Locker) bool { return false }
func (*Guest) Signal()               {}
func (*Guest) Recall()               {}

func (*Loop) start() error { return errNotLinux }

// Watch implements [verbs.Host].
func (*Loop) Watch(int, verbs.Readiness, func(verbs.Readiness)) (verbs.Watch, error) {
	return nil, errNotLinux
}
