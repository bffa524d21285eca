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

// rings keeps a connection busy until both ends say that it is in shared memory.
func rings(e *end) {
	m := e.connect(conn.Config{})
	for moved := false; !moved; {
		ours := []byte("not yet")
		if m.Info().SharedMemory {
			ours = nil
		}
		must(m.SendWait(e.ctx, ours))
		theirs := m.receive()
		moved = len(ours)+len(theirs) == 0
	}
	m.exchange(largeSizes...)
	m.finish()
}
