package main

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/tests/internal/localtls"
)

func secured(e *end) {
	m := e.connect(conn.Config{TLS: localtls.Config()})
	expect(m.Info().TLS != nil, "the connection has no TLS")
	m.exchange(largeSizes...)
	m.finish()
}

func resumable(e *end) {
	m := e.connect(conn.Config{Resume: time.Minute})
	expect(m.Info().Resumable, "the connection is not resumable")
	m.exchange(largeSizes...)
	m.finish()
}

// rings keeps a local connection busy, so that it moves to shared memory if both ends can.
func rings(e *end) {
	m := e.connect(conn.Config{})
	for range 500 {
		m.exchange(64)
	}
	m.exchange(largeSizes...)
	m.finish()
}
