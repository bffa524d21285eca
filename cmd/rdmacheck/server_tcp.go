package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/net/netutil"
)

const (
	maxTCPConns = 64
	// acceptPause follows a failed accept, as when descriptors have run out.
	acceptPause = 100 * time.Millisecond
)

func (s *server) acceptTCP() {
	ln := netutil.LimitListener(s.tcp, maxTCPConns)
	for {
		c, err := ln.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(acceptPause)
			continue
		}
		s.running.Go(func() {
			defer c.Close()
			defer context.AfterFunc(s.ctx, func() { _ = c.Close() })()
			// The client reports what went wrong.
			_ = s.serveTCP(c)
		})
	}
}

func (s *server) serveTCP(c net.Conn) error {
	_ = c.SetDeadline(time.Now().Add(s.timeout))
	b := make([]byte, helloSize)
	_, err := io.ReadFull(c, b)
	if err != nil {
		return err
	}
	h, err := parseHello(b)
	if err != nil {
		return err
	}
	_, err = io.WriteString(c, greeting)
	if err != nil {
		return err
	}
	// A measurement is brief, but on a slow link its last bytes are not.
	_ = c.SetDeadline(time.Now().Add(fullMeasureTime + s.limit(maxInFlight)))
	if h.service == serviceControl {
		a := reply{Port: s.listening().port}
		a.Endpoint, a.Host, err = s.describe(s.ctx, c.LocalAddr().(*net.TCPAddr).AddrPort().Addr(), "", 0)
		if err != nil {
			return err
		}
		return json.NewEncoder(c).Encode(a)
	}
	var count uint64
	for buffer := make([]byte, 256<<10); ; {
		n, err := c.Read(buffer)
		count += uint64(n)
		if errors.Is(err, io.EOF) && h.service == serviceDiscard {
			return binary.Write(c, binary.BigEndian, count)
		}
		if err == nil && h.service != serviceDiscard {
			_, err = c.Write(buffer[:n])
		}
		if err != nil {
			return err
		}
	}
}
