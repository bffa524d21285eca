package connect

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// How long, and for how many places, a reactor remembers that a dial fell back.
const (
	fallbackMemory = 30 * time.Second
	keptFallbacks  = 4096
)

var errNoAnswer = fmt.Errorf("no answer within its head start of %v: %w", AttemptDelay, cause.ErrHandshakeTimeout)

// fallback is a dial that the preferred provider did not win.
type fallback struct {
	dialTarget dialTarget
	at         time.Time
	why        error
	// slow means that the dial had to wait, which later ones are spared. A provider
	// that fails at once costs nothing to try again.
	slow bool
	// paired means that pairing has won, so that the wait was only for rdma_cm.
	paired bool
}

// fallbacks is the recent ones, at most one for a place.
type fallbacks struct {
	byTarget map[dialTarget]*fallback
	byAge    fifo.Queue[*fallback]
}

func (fs *fallbacks) recall(p dialTarget, now time.Time) *fallback {
	for fs.byAge.Len() > 0 && (fs.byAge.Len() > keptFallbacks || now.Sub((*fs.byAge.Front()).at) >= fallbackMemory) {
		old := fs.byAge.Pop()
		if fs.byTarget[old.dialTarget] == old {
			delete(fs.byTarget, old.dialTarget)
		}
	}
	return fs.byTarget[p]
}

// note reports whether the fallback is news. An old one is not renewed, so that the
// preferred provider gets its turn again.
func (fs *fallbacks) note(f *fallback) bool {
	old := fs.recall(f.dialTarget, f.at)
	if old != nil && old.paired == f.paired {
		if f.slow && !old.slow {
			old.why, old.slow = f.why, true
		}
		return false
	}
	if fs.byTarget == nil {
		fs.byTarget = map[dialTarget]*fallback{}
	}
	fs.byTarget[f.dialTarget] = f
	fs.byAge.Push(f)
	return true
}

// noteWinner returns why the preferred provider did not win, or nil if it did.
func (r *race) noteWinner(a *attempt) error {
	d, n := r.dialer, r.dialer.network
	f := &fallback{dialTarget: d.dialTarget(), at: n.loop.Now(), slow: r.secondStarted && r.remembered == nil, paired: a.track.provider.Paired}
	switch {
	case f.paired && f.slow:
		f.why = errNoAnswer
		n.fallbacks.note(f)
		return nil
	case f.paired && (r.remembered != nil || d.cfg.Options.PortPair != 0):
		return nil
	case a.track.provider.Index == 0:
		delete(n.fallbacks.byTarget, d.dialTarget())
		return nil
	}
	preferred := n.engine.Hub().Providers()[0]
	// The failure on the winner's own address says the most.
	onPreferred := slices.DeleteFunc(slices.Clone(r.failures), func(f failure) bool { return f.track == nil || f.track.provider != preferred })
	own := slices.IndexFunc(onPreferred, func(f failure) bool { return f.remote == a.remote })
	var class string
	switch {
	case len(r.tracks) == 1:
		f.why, class = r.unavailable, "unavailable"
	case own >= 0:
		f.why, class = onPreferred[own].err, cause.Class(onPreferred[own].err)
	case r.remembered != nil:
		f.why, class = fmt.Errorf("remembered from %v ago: %w", f.at.Sub(r.remembered.at).Round(time.Millisecond), r.remembered.why), "remembered"
	case len(onPreferred) > 0 && r.tracks[0].running == 0:
		f.why, class = onPreferred[0].err, cause.Class(onPreferred[0].err)
	default:
		f.why, class = errNoAnswer, "no_answer"
	}
	unpaired := slices.IndexFunc(r.failures, func(f failure) bool { return f.remote == a.remote && f.track.provider.Paired })
	if unpaired >= 0 {
		f.why = fmt.Errorf("%w; pairing: %w", f.why, withoutEvent(r.failures[unpaired].err))
	}
	return n.announce(f, class, r.remembered == nil)
}

// withoutEvent drops the name of a CM event from a failure that has its own words.
func withoutEvent(err error) error {
	cm, ok := errors.AsType[*verbs.CMError](err)
	if ok && cm.Cause != nil {
		return cm.Cause
	}
	return err
}

// announce counts a fallback, and logs it if it is news. It returns the reason.
func (n *Network) announce(f *fallback, class string, remember bool) error {
	providers := n.engine.Hub().Providers()
	why, winner := fmt.Errorf("%s: %w", providers[0].Name, f.why), providers[1].Name
	n.engine.Metrics().FellBack(winner, class)
	if remember && n.fallbacks.note(f) {
		level := slog.LevelWarn
		if errors.Is(providers[0].Err, verbs.ErrNoDevice) {
			// TCP is all that this machine has.
			level = slog.LevelInfo
		}
		n.loop.Logger().Log(context.Background(), level, "fell back from RDMA", "target", f.dialTarget.name, "provider", winner, "because", why)
	}
	return why
}

// NoteFallback announces that a datagram endpoint has found a peer on the fallback. A
// nil reason means that RDMA had not answered.
func (n *Network) NoteFallback(target string, resolver *net.Resolver, why error) {
	f, class := &fallback{dialTarget: datagramTarget(target, resolver), at: n.loop.Now(), why: why, slow: why == nil}, cause.Class(why)
	if f.slow {
		f.why, class = errNoAnswer, "no_answer"
	} else if n.preferred().Err != nil || errors.Is(why, errors.ErrUnsupported) {
		class = "unavailable"
	}
	_ = n.announce(f, class, true)
}

// SlowLately reports whether RDMA has lately kept a datagram endpoint waiting for a peer.
func (n *Network) SlowLately(target string, resolver *net.Resolver) bool {
	f := n.fallbacks.recall(datagramTarget(target, resolver), n.loop.Now())
	return f != nil && f.slow
}

func datagramTarget(target string, resolver *net.Resolver) dialTarget {
	return dialTarget{name: "datagrams to " + target, resolver: resolver}
}
