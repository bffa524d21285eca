//go:build linux

package main

import (
	"bytes"
	"io"
	"strings"
	"testing"
)

func FuzzHelloAndReply(f *testing.F) {
	f.Add(hello{serviceEcho, 7}.encode())
	f.Add([]byte(`{"Host":[{"Status":"ok","Name":"a\u001b[2J","Detail":"b\u0007","Advice":"c\r"}],"Port":1}`))
	f.Add([]byte(`{"Error":"a","Advice":"b"}`))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := parseHello(b)
		if err == nil && !bytes.Equal(h.encode(), b) {
			t.Errorf("%x is taken as %+v", b, h)
		}
		var a reply
		if a.decode(b) != nil {
			return
		}
		rep := newReport(io.Discard)
		rep.add(sectionServer, a.Host...)
		var text strings.Builder
		err = rep.writeText(&text)
		if err != nil || strings.ContainsAny(text.String(), "\x00\a\b\r\x1b") {
			t.Errorf("the server's rows are printed as %q: %v", &text, err)
		}
	})
}
