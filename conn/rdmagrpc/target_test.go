package rdmagrpc

import (
	"strings"
	"testing"
)

func TestTargets(t *testing.T) {
	for text, want := range map[string]target{
		" Host:7471 , b:1":           {addrs: "host:7471,b:1", authority: "host:7471"},
		"dns:///host:7471":           {addrs: "host:7471", authority: "host:7471"},
		"DNS:///host":                {addrs: "host:443", authority: "host"},
		"dns:///[::1]":               {addrs: "[::1]:443", authority: "[::1]"},
		"dns:host:7471":              {addrs: "host:7471", authority: "host:7471"},
		"dns:7471":                   {addrs: "dns:7471", authority: "dns:7471"},
		"dns://127.0.0.1/host:1":     {addrs: "host:1", authority: "host:1", nameServer: "127.0.0.1:53"},
		"passthrough:///[::1]:7471":  {addrs: "[::1]:7471", authority: "[::1]:7471"},
		"passthrough:///a:1,b:2\r\n": {addrs: "a:1,b:2", authority: "a:1"},
	} {
		got, err := parseTarget(text)
		if err != nil || got != want {
			t.Errorf("%q gave %+v, %v", text, got, err)
		}
	}
	for text, why := range map[string]string{"unix:///run/x": `"unix"`, "http://host:1": `"http"`, "dns://host:7471": "three slashes", "host": "port"} {
		_, err := parseTarget(text)
		if err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
