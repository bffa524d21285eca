// Package suite holds the conformance cases. A case runs on the test's
// goroutine and hands each call to one of two loops, so that it reads as
// blocking code and works on real and simulated loops alike.
package suite

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Target mirrors the public type.
type Target struct {
	Provider        verbs.Provider
	Addr            netip.Addr
	UncheckedReads  bool
	FixedReadDepths bool
	UnheldRegions   bool
}

// Case checks one promise of the contract.
type Case struct {
	Name  string
	check func(*world)
}

// Cases lists the whole suite.
func Cases() []Case {
	return slices.Concat(
		group("Device", deviceCases),
		group("Connect", connectCases),
		group("Close", closeCases),
		group("Send", sendCases),
		group("Receive", receiveCases),
		group("CQ", cqCases),
		group("Remote", remoteCases),
		group("Protection", protectionCases()),
		group("Window", windowCases),
		group("CloseOvertakes", overtakeCases),
		group("Datagram", datagramCases),
	)
}

func group(name string, cases []Case) []Case {
	named := slices.Clone(cases)
	for i := range named {
		named[i].Name = name + "/" + named[i].Name
	}
	return named
}

// Run checks the case on two fresh loops.
func (c Case) Run(t testing.TB, target Target) {
	w := &world{TB: t, Target: target}
	w.client, w.server = w.open("client"), w.open("server")
	w.info = get(w.client, "Info", func() (verbs.DeviceInfo, error) { return w.client.device.Info(), nil })
	w.can, w.limits = w.info.Capabilities, w.info.Limits
	c.check(w)
}

// world is what one case works with.
type world struct {
	testing.TB
	Target
	client, server *node
	info           verbs.DeviceInfo
	can            verbs.Capabilities
	limits         verbs.Limits
}

func (w *world) require(ok bool, format string, args ...any) {
	w.Helper()
	if !ok {
		w.Fatalf(format, args...)
	}
}

func (w *world) wantError(what string, err, want error) {
	w.Helper()
	w.require(errors.Is(err, want), "%s: got error %v, want one that wraps %q", what, err, want)
}

// supported judges the outcome of asking for a capability, and reports whether
// the case can go on to watch it work.
func (w *world) supported(what string, claimed bool, err error) bool {
	w.Helper()
	if claimed {
		w.require(err == nil, "%s is claimed, but gave: %v", what, err)
	} else {
		w.wantError(what+", which is not claimed", err, errors.ErrUnsupported)
	}
	return claimed
}

func (w *world) wantBytes(what string, got, want []byte) {
	w.Helper()
	w.require(len(got) == len(want), "%s: got %d bytes, want %d", what, len(got), len(want))
	for i := range got {
		if got[i] != want[i] {
			w.Fatalf("%s: byte %d of %d is %#x, want %#x", what, i, len(got), got[i], want[i])
		}
	}
}

func (w *world) wantPrivateData(what string, got, want []byte) {
	w.Helper()
	w.require(bytes.HasPrefix(got, want) && len(bytes.Trim(got[len(want):], "\x00")) == 0,
		"%s: got private data %x, want %x and at most zeros after it", what, got, want)
}

// pattern has no zeros and a prime period, so that a shifted copy shows.
func pattern(size, seed int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(1 + (i+seed*37)%251)
	}
	return b
}
