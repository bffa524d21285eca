//go:build linux && !release

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
)

const (
	// Each end has a buffer of transferSize. A job writes Width ranges of Size from the
	// client's to the server's, waits until they have all landed, and starts again.
	transferSize = 1 << 30
	pageSize     = 16 << 10
	batchPages   = 4096
)

func init() {
	kinds["transfer"], kinds["transfer-tcp"] = ends{serveTransfer, driveTransfer}, ends{serveTransferTCP, driveTransferTCP}
	rows = append(rows,
		row{name: "transfer-bulk", unit: "bytes/s", target: 0.9, peerName: "a TCP copy", unreleased: true,
			ours: job{Kind: "transfer", Size: transferSize, Width: 1}, peer: pair(job{Kind: "transfer-tcp", Size: transferSize, Width: 1})},
		row{name: "transfer-pages", unit: "bytes/s", target: 0.8, peerName: "TCP with writev and readv", unreleased: true,
			ours: job{Kind: "transfer", Size: pageSize, Width: batchPages}, peer: pair(job{Kind: "transfer-tcp", Size: pageSize, Width: batchPages})},
	)
}

// transferBuffer has been written to, so that no page fault is timed.
func transferBuffer() []byte { return bytes.Repeat([]byte("transfer"), transferSize/8) }

// timeBatches runs whole batches for the job's length, after one to warm up. Successive
// ones use different pages, in a random order at each end. It counts ranges.
func (j job) timeBatches(write func([]transfer.Range) error) (outcome, error) {
	random, pages := rand.New(rand.NewPCG(1, 2)), transferSize/j.Size
	local, remote := random.Perm(pages), random.Perm(pages)
	ranges := make([]transfer.Range, j.Width)
	var start time.Time
	for n := 0; ; n++ {
		for i := range ranges {
			page := (n*j.Width + i) % pages
			ranges[i] = transfer.Range{Local: local[page] * j.Size, Remote: remote[page] * j.Size, Length: j.Size}
		}
		if err := write(ranges); err != nil {
			return outcome{}, err
		}
		if n == 0 {
			start = time.Now()
		} else if took := time.Since(start); took >= j.Length {
			return outcome{PerSecond: float64(n*j.Width) / took.Seconds()}, nil
		}
	}
}

func serveTransfer(j job) (string, error) {
	r, err := j.reactor()
	if err != nil {
		return "", err
	}
	server, err := transfer.Listen(r, []string{j.listenAddr()}, transfer.ServerConfig{})
	if err != nil {
		return "", err
	}
	_, err = server.Publish("buffer", transferBuffer(), transfer.RegionConfig{Access: conn.RemoteWrite})
	return server.Addrs()[0].String(), err
}

func driveTransfer(j job) (outcome, error) {
	ctx := context.Background()
	r, err := j.reactor()
	if err != nil {
		return outcome{}, err
	}
	local, err := conn.Register(transferBuffer(), 0)
	if err != nil {
		return outcome{}, err
	}
	client, err := transfer.Dial(ctx, r, []string{j.Addr}, transfer.ClientConfig{})
	if err != nil {
		return outcome{}, err
	}
	remote, err := client.Open(ctx, "buffer")
	if err != nil {
		return outcome{}, err
	}
	return j.timeBatches(func(ranges []transfer.Range) error {
		return remote.Write(ctx, transfer.Batch{Local: local, Ranges: ranges}).Wait()
	})
}

// Over TCP a batch is the offsets of its destinations and then its bytes, and is
// answered with one byte.
func serveTransferTCP(j job) (string, error) {
	mem := transferBuffer()
	return serveEach(func(c net.Conn) {
		defer c.Close()
		offsets, pages := make([]byte, 8*j.Width), make([][]byte, j.Width)
		for _, err := io.ReadFull(c, offsets); err == nil; _, err = io.ReadFull(c, offsets) {
			for i := range pages {
				pages[i] = mem[binary.BigEndian.Uint64(offsets[8*i:]):][:j.Size]
			}
			if readScattered(c.(*net.TCPConn), pages) != nil {
				return
			}
			_, _ = c.Write([]byte{0})
		}
	})
}

// readScattered fills the pages with readv.
func readScattered(c *net.TCPConn, pages [][]byte) error {
	// More than this is seldom waiting, and a longer list only costs time.
	const pagesPerCall = 256
	raw, err := c.SyscallConn()
	for len(pages) > 0 && err == nil {
		var n int
		var readErr error
		err = raw.Read(func(fd uintptr) bool {
			n, readErr = unix.Readv(int(fd), pages[:min(len(pages), pagesPerCall)])
			return !errors.Is(readErr, unix.EAGAIN)
		})
		if err = errors.Join(err, readErr); err == nil && n == 0 {
			return io.ErrUnexpectedEOF
		}
		for n > 0 {
			filled := min(n, len(pages[0]))
			if n, pages[0] = n-filled, pages[0][filled:]; len(pages[0]) == 0 {
				pages = pages[1:]
			}
		}
	}
	return err
}

func driveTransferTCP(j job) (outcome, error) {
	mem := transferBuffer()
	c, err := net.Dial("tcp", j.Addr)
	if err != nil {
		return outcome{}, err
	}
	offsets, list := make([]byte, 8*j.Width), make(net.Buffers, 1+j.Width)
	return j.timeBatches(func(ranges []transfer.Range) error {
		list[0] = offsets
		for i, r := range ranges {
			binary.BigEndian.PutUint64(offsets[8*i:], uint64(r.Remote))
			list[1+i] = mem[r.Local:][:r.Length]
		}
		unsent := list
		if _, err := unsent.WriteTo(c); err != nil {
			return err
		}
		_, err := io.ReadFull(c, offsets[:1])
		return err
	})
}
