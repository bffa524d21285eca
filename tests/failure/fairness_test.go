//go:build linux

package failure

import (
	"errors"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
)

func TestServerThatKeepsItsBacklogFullStillHearsItsPeer(t *testing.T) {
	var stopped atomic.Bool
	stream := func(c *conn.Conn) {
		for !stopped.Load() && c.Send(make([]byte, 3000)) == nil {
			continue
		}
	}
	p := connect(t, plainSide(t), plainSide(t), conn.Config{OnMessage: func(*conn.Conn, conn.Message) {}}, conn.Config{
		MaxBacklog: 1, OnWritable: stream, OnMessage: func(c *conn.Conn, m conn.Message) {
			stopped.Store(string(m.Bytes()) == "stop")
			stream(c)
		},
	})
	bed.Must(t, errors.Join(p.Client.Send([]byte("start")), p.Client.Send([]byte("stop"))))
	bed.Until(t, "the server has received", stopped.Load)
	p.Finish(t)
}

func TestServerWhoseAnswersFillItsBacklogStillGetsToWrite(t *testing.T) {
	const requests = 10
	answered, answeredBeforeWriting := 0, make(chan int, requests)
	p := connect(t, plainSide(t), plainSide(t), conn.Config{}, conn.Config{
		MaxBacklog: 1,
		OnMessage: func(c *conn.Conn, m conn.Message) {
			answered++
			bed.Echo(c, m)
		},
		OnWritable: func(*conn.Conn) { answeredBeforeWriting <- answered },
	})
	p.Server.Pause()
	for n := range requests {
		bed.Must(t, p.Client.Send(numbered(n)))
	}
	bed.Until(t, "the requests have arrived", func() bool { return p.Server.Stats().MessagesReceived == requests })
	p.Server.Resume()
	n := bed.Receive(t, answeredBeforeWriting)
	if n > 2 {
		t.Errorf("OnWritable had to wait for %d answers", n)
	}
	p.Finish(t)
}
