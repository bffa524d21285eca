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

// Assist has nothing to do where no loop runs.
type Assist struct{ assist }

func (*Assist) Delivered(bool)        {}
func (*Assist) Enter() bool           { return false }
func (*Assist) Leave()                {}
func (*Assist) Wait(sync.Locker) bool { return false }
func (*Assist) Signal()               {}
func (*Assist) Recall()               {}

func (*Loop) start() error { return errNotLinux }

// Watch implements [verbs.Host].
func (*Loop) Watch(int, verbs.Readiness, func(verbs.Readiness)) (verbs.Watch, error) {
	return nil, errNotLinux
}
