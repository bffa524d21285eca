package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"time"
)

// withTCP gives use a TCP connection to a service, and ends it after limit.
func (c *client) withTCP(ctx context.Context, addr hostPort, to service, limit time.Duration, use func(*net.TCPConn) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	tcp, err := c.tcpDialer.DialContext(ctx, "tcp", addr.String())
	if err != nil {
		return err
	}
	defer tcp.Close()
	defer context.AfterFunc(ctx, func() { _ = tcp.Close() })()
	answer := make([]byte, len(greeting))
	_, err = tcp.Write(hello{service: to}.encode())
	if err == nil {
		_, err = io.ReadFull(tcp, answer)
	}
	if err == nil {
		err = checkGreeting(answer)
	}
	if err == nil {
		err = use(tcp.(*net.TCPConn))
	}
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("%w from %v within %v", errNoAnswer, addr, limit)
	}
	return err
}

// askOverTCP gets a server's description. It is soon given up, because a firewall
// that drops TCP is common and RDMA does not need it.
func (c *client) askOverTCP(ctx context.Context, addr hostPort) (reply, error) {
	var a reply
	err := c.withTCP(ctx, addr, serviceControl, c.timeout/2, func(tcp *net.TCPConn) error {
		b, err := io.ReadAll(io.LimitReader(tcp, maxReply))
		if err != nil {
			return err
		}
		return a.decode(b)
	})
	if err != nil {
		return reply{}, err
	}
	return a, nil
}

func (c *client) checkTCP(ctx context.Context) (string, error) {
	addr := c.addr.tcp()
	_, err := c.askOverTCP(ctx, addr)
	if err != nil {
		return "", &verdict{statusWarn, err.Error(), fmt.Sprintf("RDMA does not need it, but to compare speeds, open TCP port %d on the server", addr.port)}
	}
	c.tcpWorks = true
	return fmt.Sprintf("the server answers on %v", addr), nil
}

// pingTCP writes whenever it has no more to read, which batches as RDMA's loop does.
func (c *client) pingTCP(ctx context.Context, p *pinger) error {
	return c.withTCP(ctx, c.addr.tcp(), servicePing, p.duration+c.timeout, func(tcp *net.TCPConn) error {
		const size = rateWindow * pingSize
		in, out := bufio.NewReaderSize(tcp, size), bufio.NewWriterSize(tcp, size)
		send := func(b []byte) error {
			_, err := out.Write(b)
			return err
		}
		echo := make([]byte, pingSize)
		for done, err := false, p.fill(send); ; done, err = p.receive(echo, send) {
			if done || err != nil {
				return err
			}
			if in.Buffered() < pingSize {
				err := out.Flush()
				if err != nil {
					return err
				}
			}
			_, err := io.ReadFull(in, echo)
			if err != nil {
				return err
			}
		}
	})
}

// streamTCP sends block over and over, and returns gigabits a second.
func (c *client) streamTCP(ctx context.Context, block []byte) (rate float64, err error) {
	err = c.withTCP(ctx, c.addr.tcp(), serviceDiscard, c.measureTime()+c.limit(maxInFlight), func(tcp *net.TCPConn) error {
		start, sent := time.Now(), uint64(0)
		for ; sent == 0 || time.Since(start) < c.measureTime(); sent += uint64(len(block)) {
			_, err := tcp.Write(block)
			if err != nil {
				return err
			}
		}
		err := tcp.CloseWrite()
		if err != nil {
			return err
		}
		count := make([]byte, 8)
		_, err = io.ReadFull(tcp, count)
		if err != nil {
			return err
		}
		rate = gigabits(sent, start)
		return checkCount(count, sent)
	})
	return rate, err
}
