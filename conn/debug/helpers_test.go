//go:build linux

package debug

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// patient is Handler for a machine that may be slow.
func patient(reactors ...*reactor.Reactor) *handler { return newHandler(testenv.Patience, reactors) }

func serve(h http.Handler, r *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

func get(h http.Handler, query string) *httptest.ResponseRecorder {
	return serve(h, httptest.NewRequest(http.MethodGet, "/any/path?"+query, nil))
}

func body(t testing.TB, h http.Handler, query string) string {
	t.Helper()
	w := get(h, query)
	if w.Code != http.StatusOK {
		t.Fatalf("?%s: status %d: %s", query, w.Code, w.Body)
	}
	return w.Body.String()
}

func fetch(t testing.TB, h http.Handler, query string) (r report) {
	t.Helper()
	bed.Must(t, json.Unmarshal([]byte(body(t, h, "format=json&"+query)), &r))
	return r
}

func wantPhrases(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("no %q in:\n%.9000s", phrase, strings.Replace(text, pageStyle, "", 1))
		}
	}
}

func want[T comparable](t *testing.T, what string, got, wanted T) {
	t.Helper()
	if got != wanted {
		t.Errorf("%s: got %+v, want %+v", what, got, wanted)
	}
}
