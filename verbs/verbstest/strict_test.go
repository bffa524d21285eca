package verbstest_test

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// breaches collects what would fail a test.
type breaches struct {
	testing.TB
	all []string
}

func (b *breaches) Errorf(format string, args ...any) {
	b.all = append(b.all, fmt.Sprintf(format, args...))
}

var here = netip.MustParseAddr("192.0.2.1")

// The suite makes bad requests on purpose, so its breaches are put aside.
func TestProfilesConform(t *testing.T) {
	for _, profile := range []verbstest.Profile{verbstest.MLX5, verbstest.BnxtRE, verbstest.IRDMA, verbstest.ERDMA} {
		t.Run(string(profile), func(t *testing.T) {
			f := verbstest.NewFabric(1)
			strict := verbstest.NewStrict(&breaches{TB: t}, f.AddNode(profile.Transport(), here).Provider(), profile, 0)
			verbstest.Run(t, verbstest.Target{Provider: verbstest.NewFaulty(strict, 1), Addr: here, UnheldRegions: profile == verbstest.MLX5})
			live := f.Live()
			if live != (verbstest.Resources{}) || strict.Pinned() != 0 {
				t.Errorf("still open: %+v, with %d bytes pinned", live, strict.Pinned())
			}
		})
	}
}

// adapter is a profile's device with a PD, used through the verbs themselves.
type adapter struct {
	*breaches
	fabric *verbstest.Fabric
	strict *verbstest.Strict
	id     verbs.ID
	pd     verbs.PD
}

func openAdapter(t *testing.T, profile verbstest.Profile) *adapter {
	a := &adapter{breaches: &breaches{TB: t}, fabric: verbstest.NewFabric(1)}
	a.strict = verbstest.NewStrict(a.breaches, a.fabric.AddNode(verbs.RoCE, here).Provider(), profile, 0)
	l, err := loop.New(loop.Config{Simulator: a.strict.Simulator()})
	bed.Must(t, err)
	stack, err := a.strict.Open(l, nil)
	bed.Must(t, err)
	a.id, err = stack.NewID(verbs.Reliable)
	bed.Must(t, errors.Join(err, a.id.Bind(netip.AddrPortFrom(here, 0))))
	a.pd = slowResult(a, a.id.Path().Device.AllocPD)
	return a
}

// slowResult waits for a call, which under a profile must take its time.
func slowResult[T any](a *adapter, call func(result func(T, error))) (value T) {
	finished := false
	call(func(made T, err error) {
		bed.Must(a, err)
		value, finished = made, true
	})
	if finished || !a.fabric.RunUntil(time.Second, func() bool { return finished }) {
		a.Fatal("the result came at once, or never")
	}
	return value
}

func (a *adapter) createQP(cqDepth int, sizes verbs.QPSizes) (verbs.CQ, verbs.QP) {
	cq := slowResult(a, func(result func(verbs.CQ, error)) {
		a.id.Path().Device.CreateCQ(verbs.CQConfig{Depth: cqDepth, Notify: func() {}}, result)
	})
	return cq, slowResult(a, func(result func(verbs.QP, error)) {
		a.id.CreateQP(a.pd, verbs.QPConfig{SendCQ: cq, ReceiveCQ: cq, Sizes: sizes}, result)
	})
}

func TestProfilesRoundAndPinAsTheirDriversDo(t *testing.T) {
	asked := verbs.QPSizes{SendDepth: 128, SendSegments: 4, Inline: 188, ReceiveDepth: 100, ReceiveSegments: 1}
	for profile, want := range map[verbstest.Profile]struct{ cq, send, segments, inline, kib int }{
		verbstest.MLX5:   {16383, 170, 4, 188, 1024 + 64 + 4 + 4},
		verbstest.BnxtRE: {32768, 128, 4, 96, 1024 + 72 + 16},
		verbstest.IRDMA:  {8192, 128, 4, 101, 520 + 32 + 4 + 4},
		verbstest.ERDMA:  {8192, 128, 1, 96, 256 + 16 + 4},
	} {
		a := openAdapter(t, profile)
		cq, qp := a.createQP(8192, asked)
		got, s := want, qp.Sizes()
		got.cq, got.send, got.segments, got.inline, got.kib = cq.Depth(), s.SendDepth, s.SendSegments, s.Inline, a.strict.Pinned()>>10
		if got != want {
			t.Errorf("%s: got %+v, want %+v", profile, got, want)
		}
	}
}

func TestRequestThatAnAdapterWouldRefuseFailsTheTest(t *testing.T) {
	for words, tc := range map[string]struct {
		profile verbstest.Profile
		request verbs.SendRequest
	}{
		"without RemoteWrite": {verbstest.IRDMA, verbs.SendRequest{Op: verbs.OpRead}},
		"too many segments":   {verbstest.ERDMA, verbs.SendRequest{Segments: make([]verbs.Segment, 1)}},
		"are inline":          {verbstest.BnxtRE, verbs.SendRequest{Flags: verbs.Inline}},
		"no opcode":           {verbstest.BnxtRE, verbs.SendRequest{Op: verbs.OpSendInvalidate}},
		"a window covers":     {verbstest.MLX5, verbs.SendRequest{Op: verbs.OpBind, Bind: &verbs.Binding{Length: math.MaxInt}}},
	} {
		a := openAdapter(t, tc.profile)
		_, qp := a.createQP(16, verbs.QPSizes{SendDepth: 4, SendSegments: 4, Inline: 188, ReceiveDepth: 1, ReceiveSegments: 1})
		memory := make([]byte, 100)
		a.pd.Register(memory, verbs.LocalWrite, func(mr verbs.MR, _ error) {
			tc.request.Segments = append(slices.Clone(tc.request.Segments), verbs.Segment{Bytes: memory, Key: mr.LocalKey()})
		})
		a.fabric.Advance(time.Second)
		n, err := qp.PostSend([]verbs.SendRequest{tc.request})
		if n != 0 || err == nil || len(a.all) != 1 || !strings.Contains(a.all[0], words) {
			t.Errorf("%s: posted %d with %v, and reported %q", words, n, err, a.all)
		}
		_, err = qp.PostReceive(make([]verbs.ReceiveRequest, 2))
		if !errors.Is(err, verbs.ErrQueueFull) || len(a.all) != 2 {
			t.Errorf("an overflow gave %v, and reported %q", err, a.all)
		}
	}
}
