package main

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// cacheTime keeps clients from making the server open its devices over and over.
const cacheTime = 2 * time.Second

// hostCache is a server's latest look at its host. Users mend a host between two
// runs of the client, and leave the server running.
type hostCache struct {
	mu      sync.Mutex
	taken   time.Time
	devices []verbs.DeviceInfo
	rows    []row
}

// describe returns the server's port for a connection, as host.endpoint finds it,
// and the rows of its host.
func (s *server) describe(ctx context.Context, local netip.Addr, device string, port int) (endpoint, []row, error) {
	c := &s.current
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.taken) > cacheTime {
		devices, err := s.r.Devices(ctx)
		if err != nil {
			return endpoint{}, nil, err
		}
		_, rows := s.inspect()
		rows = append(rows, s.providerRows(devices)...)
		more := len(rows) - maxHostRows + 1
		if more > 1 {
			rows = append(rows[:maxHostRows-1], row{Name: "more", Status: statusSkip, Detail: fmt.Sprintf("the server's own table has %d more rows", more)})
		}
		c.taken, c.devices, c.rows = time.Now(), devices, rows
	}
	return s.endpoint(c.devices, local, device, port), c.rows, nil
}
