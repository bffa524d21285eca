//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
)

// serveHTTP answers every request with Size bytes, in writes of the size that io.Copy makes.
func serveHTTP(j job) (string, error) {
	ln, err := j.listenStream()
	if err != nil {
		return "", err
	}
	const copySize = 32 * kib
	block, length := noise(copySize), strconv.Itoa(j.Size)
	reply := func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", length)
		w.Header().Set("Content-Type", "application/octet-stream")
		var err error
		for left := j.Size; left > 0 && err == nil; left -= copySize {
			_, err = w.Write(block[:min(left, copySize)])
		}
	}
	go func() { log.Fatal(http.Serve(ln, http.HandlerFunc(reply))) }()
	return ln.Addr().String(), nil
}

// byteCounter lets a meter count bytes, since a round may be shorter than one download.
type byteCounter struct{ *meter }

func (c byteCounter) Write(b []byte) (int, error) {
	c.done.Add(int64(len(b)))
	return len(b), nil
}

// driveHTTP has one request in flight on each connection.
func driveHTTP(j job) (outcome, error) {
	client := http.Client{Transport: &http.Transport{
		DialContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return j.dialStream(ctx) },
		MaxIdleConnsPerHost: j.Conns,
		DisableKeepAlives:   j.Redial,
	}}
	m := newMeter()
	get := func(buffer []byte) error {
		response, err := client.Get("http://" + j.Addr)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		n, err := io.CopyBuffer(byteCounter{m}, response.Body, buffer)
		if err == nil && n != int64(j.Size) {
			return fmt.Errorf("a reply has %d bytes", n)
		}
		return err
	}
	for range j.Conns {
		go func() {
			buffer := make([]byte, 32*kib)
			var err error
			for err == nil {
				err = get(buffer)
			}
			m.check(err)
		}()
	}
	got, err := m.measure(j)
	got.PerSecond /= float64(j.Size)
	got.CPUEach *= float64(j.Size)
	return got, err
}
