// Package debug serves a status page of reactors, as HTML and JSON: devices,
// pools, listeners, recent failed dials, transfers in progress, and each connection
// with its state, provider, path, encryption, breaks, credits, counters, last error
// and latest transitions.
//
// It shows no memory keys, private data or payloads, but it does show addresses
// and the names of regions, and has no access control. Serve it only to those who
// operate the program.
package debug

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/sysfs"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// loopTimeout is how long a loop may be silent before it is reported as stuck.
const loopTimeout = 3 * time.Second

// Handler returns the status page of the reactors, which may be mounted at any
// path. It panics if one is nil. It answers GET and HEAD, with these parameters:
//
//	format  html or json; the default follows the Accept header
//	q       words that a connection must all match: part of an address, of
//	        the dialled name or of its state, "paused", or "#" and its ID
//	state   one state, such as Established
//	limit   connections to a page, up to 1000; the default is 50
//	page    which page, from 1
//
// A reactor that is closed, or whose loop does not answer within 3 s, is reported
// as such beside the others. Handler may be called anywhere.
func Handler(reactors ...*reactor.Reactor) http.Handler { return newHandler(loopTimeout, reactors) }

type handler struct{ probes []*probe }

func newHandler(timeout time.Duration, reactors []*reactor.Reactor) *handler {
	h := new(handler)
	for i, r := range reactors {
		if r == nil {
			panic("debug: Handler was given a nil reactor")
		}
		if !slices.Contains(reactors[:i], r) {
			h.probes = append(h.probes, &probe{reactor: r, devices: sysfs.System, timeout: timeout, asking: make(chan struct{}, 1)})
		}
	}
	return h
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		header.Set("Allow", "GET, HEAD")
		http.Error(w, "the status page is read-only; use GET", http.StatusMethodNotAllowed)
		return
	}
	q, err := parseQuery(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	found := h.gather(r.Context(), q)
	err = r.Context().Err()
	if err != nil {
		// The request has ended, so the report would wrongly show stuck reactors.
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}

	var body bytes.Buffer
	if q.json {
		header.Set("Content-Type", "application/json")
		encoder := json.NewEncoder(&body)
		encoder.SetIndent("", "  ")
		err = encoder.Encode(found)
	} else {
		header.Set("Content-Type", "text/html; charset=utf-8")
		err = page{found, q}.render(&body)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'")
	_, _ = body.WriteTo(w)
}
