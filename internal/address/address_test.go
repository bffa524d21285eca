package address

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestTypedFormsGiveTheCleanOne(t *testing.T) {
	for typed, want := range map[string]string{
		" Node-7.Example.COM:7471\r\n": "node-7.example.com:7471",
		"[2001:DB8:0::1]:80":           "[2001:db8::1]:80",
		"[fe80::1%Eth0]:80":            "[fe80::1%Eth0]:80",
		"[::ffff:127.0.0.1]:080":       "127.0.0.1:80",
		"[127.0.0.1]:1":                "127.0.0.1:1",
		":9":                           "127.0.0.1:9",
	} {
		got, err := ParseRemote(typed)
		if err != nil || got.String() != want {
			t.Errorf("%q: got %v, %v; want %s", typed, got, err, want)
		}
	}
}

func TestMalformedAddressesSayWhy(t *testing.T) {
	for typed, why := range map[string]string{
		"":                "missing port",
		"host":            "missing port",
		"::1:80":          "too many colons",
		"[::1:80":         "missing ']'",
		"host:65536":      "port is not a number",
		"host:":           "port is not a number",
		"host:0":          "port 0",
		"rdma://host:1":   "URL",
		"256.1.1.1:1":     "not a valid IP",
		"127.0.0.01:1":    "not a valid IP",
		"[::g]:1":         "not a valid IP",
		"two words:1":     "character",
		"host/path.com:1": "character",
	} {
		_, err := ParseRemote(typed)
		if !errors.Is(err, ErrMalformed) || !strings.Contains(err.Error(), why) {
			t.Errorf("%q: got %v, want %q", typed, err, why)
		}
	}
}

func TestPortInUseGetsARemedyThatFits(t *testing.T) {
	cause := errors.New("in use")
	for port, want := range map[uint16]string{0: "no ephemeral port is free", 7471: "another port"} {
		err := InUse(port, cause)
		if !errors.Is(err, cause) || !strings.Contains(err.Error(), want) {
			t.Errorf("port %d: got %v", port, err)
		}
	}
}

func TestListsOfAddresses(t *testing.T) {
	all, clean, err := ParseRemotes(" A.test:1, [::]:+2 ,:03")
	got := fmt.Sprint(all)
	if err != nil || got != "[a.test:1 [::1]:2 127.0.0.1:2 127.0.0.1:3]" || clean != "a.test:1,[::]:2,127.0.0.1:3" {
		t.Errorf("got %s, %q, %v", got, clean, err)
	}
	for typed, why := range map[string]string{"a:1,": "missing port", "a,b:1": "missing port", strings.Repeat("a:1,", 1024) + "a:1": "limit is 1024"} {
		_, _, err := ParseRemotes(typed)
		if !errors.Is(err, ErrMalformed) || !strings.Contains(err.Error(), why) {
			t.Errorf("%.20q: got %v, want %q", typed, err, why)
		}
	}
}
