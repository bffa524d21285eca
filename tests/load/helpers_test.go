//go:build linux

package load

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/debug"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// expose lets the peer of owner Read and Write memory.
func expose(t *testing.T, owner *conn.Conn, memory []byte) conn.Descriptor {
	t.Helper()
	remote, err := owner.Describe(bed.Context(t), bed.Register(t, memory, conn.RemoteRead|conn.RemoteWrite).All())
	bed.Must(t, err)
	return remote
}

func ignore(*conn.Conn, conn.Message) {}

// status is the part of the status page that these tests read.
type status struct {
	Reactors []struct {
		Listeners []struct {
			InvalidClients int `json:"invalid_clients"`
		}
	}
	Connections []struct{ Window int }
}

func statusOf(t *testing.T, r *reactor.Reactor) (s status) {
	t.Helper()
	page := httptest.NewRecorder()
	debug.Handler(r).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/?format=json", nil))
	bed.Must(t, json.Unmarshal(page.Body.Bytes(), &s))
	return s
}

func newReactor(t *testing.T) *reactor.Reactor { return bed.Reactor(t, reactor.Config{}) }
