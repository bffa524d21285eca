package main

import (
	"errors"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

func TestCommandLine(t *testing.T) {
	for line, want := range map[string]string{
		"":                                       "",
		"-quick -json -provider IWARP":           "",
		"SERVER -addr :0":                        "",
		"client -addr [::1]:7471 -quick":         "",
		"serve":                                  `unknown command "serve"`,
		"client":                                 "-addr is missing",
		"client host:1":                          "as in -addr host:1",
		"client -addr host":                      "is not HOST:PORT",
		"client -addr host:0":                    "port 0 cannot be reached",
		"server -addr host:65535":                "none follows 65535",
		"server -addr host:1 -quick":             "not defined",
		"client -addr host:1 -timeout 0":         "use 1s to 5m0s",
		"client -addr host:1 -spin -1s":          "cannot be negative",
		"client -addr host:1 -provider mellanox": "use any, ibv or iwarp",
	} {
		_, err := parse(strings.Fields(line))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", line, err, want)
		}
	}
}

func TestMTUsAreJudgedByTransport(t *testing.T) {
	for _, c := range []struct {
		transport     verbs.Transport
		local, remote int
		want          status
	}{
		{verbs.RoCE, 4096, 4096, statusOK},
		{verbs.RoCE, 4096, 1024, statusFail},
		{verbs.RoCE, 1024, 4096, statusWarn},
		{verbs.InfiniBand, 4096, 2048, statusWarn},
	} {
		got := statusOK
		_, err := compareMTUs(endpoint{Transport: c.transport, MTU: c.local}, endpoint{Transport: c.transport, MTU: c.remote})
		v, ok := errors.AsType[*verdict](err)
		if ok {
			got = v.status
		}
		if got != c.want {
			t.Errorf("%+v gave %s", c, got)
		}
	}
}
