//go:build linux

package main

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// link is what lies between client and server. The zero value is plain loopback.
type link struct {
	RoundTrip     time.Duration
	BitsPerSecond float64
}

// queueTime is how much may wait in front of a link, as in a switch.
const queueTime = 2 * time.Millisecond

// carries returns how many bytes the link takes in a time.
func (l link) carries(d time.Duration) int { return int(l.BitsPerSecond / 8 * d.Seconds()) }

// holds is the most that one direction has on its way and in its queue.
func (l link) holds() int { return l.carries(l.RoundTrip/2 + queueTime) }

// relay returns an address that leads to target across the link, until ctx ends. All its
// connections share the link's rate.
func (l link) relay(ctx context.Context, target string) (string, error) {
	ln, err := (&net.ListenConfig{Control: l.narrowSocket}).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	context.AfterFunc(ctx, func() { _ = ln.Close() })
	up, down := &lane{link: l}, &lane{link: l}
	go func() {
		for {
			client, err := ln.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(ctx, func() { _ = client.Close() })
			server, err := (&net.Dialer{Control: l.narrowSocket}).DialContext(ctx, "tcp", target)
			if err != nil {
				_ = client.Close()
				continue
			}
			context.AfterFunc(ctx, func() { _ = server.Close() })
			go up.carry(server.(*net.TCPConn), client)
			go down.carry(client.(*net.TCPConn), server)
		}
	}()
	return ln.Addr().String(), nil
}

// narrowSocket keeps the relay's sockets from holding more than the link does. Ethernet's
// segments keep the sender's buffer, which the kernel sizes by them, near what it would be there.
func (l link) narrowSocket(_, _ string, raw syscall.RawConn) (err error) {
	const segment = 1448
	buffer := l.carries(queueTime / 2)
	controlErr := raw.Control(func(fd uintptr) {
		err = errors.Join(
			syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, segment),
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, buffer),
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, buffer))
	})
	return errors.Join(controlErr, err)
}

// lane is one direction of a link.
type lane struct {
	link
	mu sync.Mutex
	// idle is when the last byte that has been booked has left.
	idle time.Time
}

// book queues n bytes, and returns when they arrive.
func (l *lane) book(n int) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if l.idle.Before(now) {
		l.idle = now
	}
	l.idle = l.idle.Add(time.Duration(float64(n) * 8 / l.BitsPerSecond * float64(time.Second)))
	return l.idle.Add(l.RoundTrip / 2)
}

type parcel struct {
	bytes   []byte
	arrival time.Time
}

// carry copies one connection's bytes, through a ring that has just the room of the link.
func (l *lane) carry(to *net.TCPConn, from net.Conn) {
	// A read takes more than a microsecond, so the ring fills before this does.
	parcels := make(chan parcel, (l.RoundTrip/2+queueTime)/time.Microsecond)
	var delivered atomic.Int64
	room := make(chan struct{}, 1)
	go func() {
		for p := range parcels {
			time.Sleep(time.Until(p.arrival))
			_, err := to.Write(p.bytes)
			if err != nil {
				_ = from.Close()
			}
			delivered.Add(int64(len(p.bytes)))
			select {
			case room <- struct{}{}:
			default:
			}
		}
		_ = to.CloseWrite()
	}()
	defer close(parcels)
	ring := make([]byte, l.holds())
	for taken := 0; ; {
		free := len(ring) - (taken - int(delivered.Load()))
		if free == 0 {
			<-room
			continue
		}
		space := ring[taken%len(ring):]
		n, err := from.Read(space[:min(len(space), free, l.carries(queueTime/4))])
		if err != nil {
			return
		}
		taken += n
		parcels <- parcel{space[:n], l.book(n)}
	}
}
