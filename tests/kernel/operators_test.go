//go:build linux && rdmavm

package kernel

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/debug"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func wantPhrases(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("no %q in:\n%s", phrase, text)
		}
	}
}

func TestRdmacheckPairsFromEitherKindOfAddress(t *testing.T) {
	onceInGuest(t)
	for addr, connected := range map[string]string{onNoDevice: "on the server, by pairing", "192.0.2.1": "(RoCE) on the server\n"} {
		check := exec.CommandContext(t.Context(), testenv.Example(t, "cmd/rdmacheck"), "-quick", "-timeout", "1m", "-traffic-class", "106", "-addr", addr+":0")
		report, err := check.Output()
		t.Logf("%s", report)
		bed.Must(t, err)
		wantPhrases(t, string(report), connected, "pairs of ports carry messages", "traffic class 106", "port 1 (RoCE) here counted")
	}
}

func TestStatusPageHasTheKernelsCountersAndThePairing(t *testing.T) {
	onceInGuest(t)
	r := pairingOn(t, "rxe0")
	_, err := conn.Dial(bed.Context(t), r, listenOnNoDevice(t, r, conn.Config{}).Addr().String(), conn.Config{})
	bed.Must(t, err)
	w := httptest.NewRecorder()
	debug.Handler(r).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/?format=json", nil))
	var page struct {
		Reactors []struct {
			Devices []struct {
				Name  string
				Ports []struct{ Counters map[string]uint64 }
			}
		}
	}
	bed.Must(t, json.Unmarshal(w.Body.Bytes(), &page))
	var received uint64
	for _, d := range page.Reactors[0].Devices {
		if d.Name == "rxe0" {
			received = d.Ports[0].Counters["rcvd_pkts"]
		}
	}
	if received == 0 {
		t.Error("rxe0 has counted no packet")
	}
	wantPhrases(t, w.Body.String(), `"made_by": "pairing"`, "on rxe0 port 1 to GID")
}
