package debug

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
)

// Limits of a query.
const (
	defaultLimit = 50
	maxLimit     = 1000
	maxSearch    = 256
)

// query is what a request asks for.
type query struct {
	Search      string
	State       fsm.State
	Page, Limit int
	json        bool
	words       []string
}

func parseQuery(r *http.Request) (query, error) {
	values, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return query{}, err
	}
	get := func(name string) string { return strings.TrimSpace(values.Get(name)) }
	var errs []error
	number := func(name string, byDefault, most int) int {
		n, err := strconv.Atoi(cmp.Or(get(name), strconv.Itoa(byDefault)))
		if err != nil || n < 1 || n > most {
			errs = append(errs, fmt.Errorf("%s must be a number from 1 to %d", name, most))
		}
		return n
	}
	q := query{Search: get("q"), Page: number("page", 1, math.MaxInt32), Limit: number("limit", defaultLimit, maxLimit)}

	if len(q.Search) > maxSearch {
		return q, fmt.Errorf("q must be at most %d bytes", maxSearch)
	}
	for word := range strings.FieldsSeq(strings.ToLower(q.Search)) {
		q.words = append(q.words, canonical(word))
	}

	name := get("state")
	if name != "" {
		all := states()
		i := slices.IndexFunc(all, func(s fsm.State) bool { return strings.EqualFold(string(s), name) })
		if i >= 0 {
			q.State = all[i]
		} else {
			errs = append(errs, fmt.Errorf("state must be one of %v", all))
		}
	}

	switch strings.ToLower(get("format")) {
	case "":
		accept := strings.ToLower(r.Header.Get("Accept"))
		q.json = strings.Contains(accept, "application/json") && !strings.Contains(accept, "text/html")
	case "json":
		q.json = true
	case "html":
	default:
		errs = append(errs, errors.New("format must be html or json"))
	}
	return q, errors.Join(errs...)
}

// canonical writes an address as the page does, however it was typed.
func canonical(word string) string {
	at, err := netip.ParseAddrPort(word)
	if err == nil {
		return netip.AddrPortFrom(at.Addr().Unmap(), at.Port()).String()
	}
	bare := strings.Trim(word, "[]")
	addr, err := netip.ParseAddr(bare)
	addr = addr.Unmap()
	switch {
	case err != nil:
		return word
	case addr.Is6() && bare != word:
		// Without brackets it may be the start of a longer address.
		return "[" + addr.String() + "]"
	}
	return addr.String()
}

// states lists those that a connection can be seen in.
func states() (all []fsm.State) {
	for _, t := range fsm.Connection().Transitions() {
		all = append(all, t.From)
	}
	return append(slices.Compact(all), fsm.Closed)
}

func (q query) matches(b status.Brief) bool {
	if q.State != "" && b.State != q.State {
		return false
	}
	if len(q.words) == 0 {
		return true
	}
	text := b.Local.AppendTo(make([]byte, 0, 128))
	text = b.Remote.AppendTo(append(text, ' '))
	text = fmt.Appendf(text, " %s %s", b.Target, b.State)
	if b.Paused {
		text = append(text, " paused"...)
	}
	described, id := strings.ToLower(string(text)), "#"+strconv.FormatUint(b.Serial, 10)
	return !slices.ContainsFunc(q.words, func(word string) bool { return word != id && !strings.Contains(described, word) })
}

// Link returns the query with pairs of names and values changed, on the first page
// unless they name another. It has no path, so it works wherever we are mounted.
func (q query) Link(pairs ...string) string {
	values := url.Values{"q": {q.Search}, "state": {string(q.State)}}
	if q.Limit != defaultLimit {
		values.Set("limit", strconv.Itoa(q.Limit))
	}
	for pair := range slices.Chunk(pairs, 2) {
		values.Set(pair[0], pair[1])
	}
	for name := range values {
		if values.Get(name) == "" {
			values.Del(name)
		}
	}
	return "?" + values.Encode()
}
