//go:build linux

package debug_test

import (
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/debug"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func Example() {
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	check(err)
	defer r.Close()
	_, err = conn.Listen(r, "127.0.0.1:0", conn.Config{})
	check(err)

	mux := http.NewServeMux()
	mux.Handle("/debug/rdma", debug.Handler(r))
	web := httptest.NewServer(mux)
	defer web.Close()

	// A browser gets the same as a page.
	response, err := web.Client().Get(web.URL + "/debug/rdma?format=json")
	check(err)
	defer response.Body.Close()
	var status struct {
		Total    int
		Reactors []struct {
			Status    string
			Listeners []struct{ State string }
		}
	}
	check(json.NewDecoder(response.Body).Decode(&status))
	fmt.Printf("%+v\n", status)
	// Output: {Total:0 Reactors:[{Status:running Listeners:[{State:listening}]}]}
}
