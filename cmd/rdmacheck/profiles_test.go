//go:build linux

package main

import (
	"io"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// A profile also fails the test if a check asks for what the adapter would refuse.
func TestPassesOnEachAdapterProfile(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for _, profile := range []verbstest.Profile{verbstest.MLX5, verbstest.BnxtRE, verbstest.IRDMA, verbstest.ERDMA} {
		t.Run(string(profile), func(t *testing.T) {
			t.Parallel()
			on := func(s settings) *host {
				s.reactor.Provider = verbstest.NewStrict(t, iwarp.Provider{}, profile, 8<<20)
				return testHost(t, s)
			}
			rep := newReport(io.Discard)
			srv, ok := startServer(t.Context(), on(testSettings), rep, io.Discard)
			if ok {
				defer func() { must(t, srv.close()) }()
				s := testSettings
				s.addr = srv.listening()
				(&client{host: on(s), report: rep}).run(t.Context())
			}
			var text strings.Builder
			must(t, rep.writeText(&text))
			if rep.err() != nil || len(rep.measurements) != 6 {
				t.Error(&text)
			}
		})
	}
}

func TestAnUnusableDeviceFailsWithItsReason(t *testing.T) {
	s := testSettings
	s.reactor.Provider = verbstest.NewStrict(t, iwarp.Provider{}, verbstest.MLX5NoRoCE, 0)
	h, ok := openHost(t.Context(), s)
	last := h.rows[len(h.rows)-1]
	if ok || last.Status != statusFail || !strings.Contains(last.Detail, "RoCE") {
		t.Errorf("the rows are %v", h.rows)
	}
}
