//go:build linux

package debug

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestBadQueriesSayWhatIsAllowed(t *testing.T) {
	for query, phrases := range map[string][]string{
		"limit=0":                       {"limit must be a number from 1 to 1000"},
		"limit=1001":                    {"limit must be"},
		"page=-1":                       {"page must be a number from 1"},
		"page=99999999999999999999":     {"page must be"},
		"state=up":                      {"state must be one of", "Established", "Backoff"},
		"format=xml&limit=ten":          {"format must be html or json", "limit must be"},
		"q=" + strings.Repeat("x", 257): {"q must be at most 256 bytes"},
		"q=%zz":                         {"invalid URL escape"},
	} {
		w := get(Handler(), query)
		want(t, query, w.Code, http.StatusBadRequest)
		wantPhrases(t, w.Header().Get("Content-Type"), "text/plain")
		wantPhrases(t, w.Body.String(), phrases...)
	}
	w := serve(Handler(), httptest.NewRequest(http.MethodPost, "/", nil))
	want(t, "POST", fmt.Sprint(w.Code, w.Header().Get("Allow")), "405GET, HEAD")
}

func TestFormatFollowsTheParameterAndThenAccept(t *testing.T) {
	for _, c := range []struct{ query, accept, kind string }{
		{"", "", "text/html"},
		{"", "*/*", "text/html"},
		{"", "Application/JSON", "application/json"},
		{"", "text/html,application/json;q=0.9", "text/html"},
		{"format=html", "application/json", "text/html"},
		{"format=+JSON", "text/html", "application/json"},
	} {
		r := httptest.NewRequest(http.MethodGet, "/?"+c.query, nil)
		r.Header.Set("Accept", c.accept)
		wantPhrases(t, serve(Handler(), r).Header().Get("Content-Type"), c.kind)
	}
}

func TestSearchTakesWordsAsPeopleTypeThem(t *testing.T) {
	brief := status.Brief{
		Serial: 12, State: fsm.Established, Target: "store.example:7471",
		Local: netip.MustParseAddrPort("192.0.2.1:4000"), Remote: netip.MustParseAddrPort("[2001:db8::a]:7471"),
	}
	for search, matches := range map[string]bool{
		"": true, "  STORE  estab\r\n": true, "#12": true, "192.0.2.": true, ":4000": true,
		"2001:DB8:0::A": true, "[2001:db8::a]": true, "[2001:0db8::a]:7471": true, "2001:db8::": true,
		"::ffff:192.0.2.1": true, "[::ffff:192.0.2.1]:4000": true,
		"#1": false, "paused": false, "store backoff": false, "2001:db8::b": false,
	} {
		q, err := parseQuery(httptest.NewRequest(http.MethodGet, "/?q="+url.QueryEscape(search), nil))
		bed.Must(t, err)
		want(t, search, q.matches(brief), matches)
	}
}

func TestAnAbandonedRequestBlamesNoReactor(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	w := serve(Handler(bed.Reactor(t, reactor.Config{})), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
	want(t, "status", w.Code, http.StatusServiceUnavailable)
}
