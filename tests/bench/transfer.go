//go:build linux

package main

import (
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

// transferBuffer has been written to, so that no page fault is timed. It asks for huge pages,
// because a virtual machine can take longer to fault in small ones than to run the round.
func (j job) transferBuffer() []byte {
	buffer := make([]byte, j.Memory)
	_ = unix.Madvise(buffer, unix.MADV_HUGEPAGE)
	clear(buffer)
	return buffer
}

// timeBatches moves batches of Width ranges, each when the last has landed. Successive
// ones use different pages, in a random order at each end. It counts ranges.
func (j job) timeBatches(move func([]transfer.Range) error) (outcome, error) {
	random, pages := rand.New(rand.NewPCG(1, 2)), j.Memory/j.Size
	local, remote := random.Perm(pages), random.Perm(pages)
	ranges, page := make([]transfer.Range, j.Width), 0
	moveFor := func(d time.Duration) (got outcome, err error) {
		start, moved := j.stopwatch(), 0
		for err == nil && (moved == 0 || time.Since(start.at) < d) {
			for i := range ranges {
				page = (page + 1) % pages
				ranges[i] = transfer.Range{Local: local[page] * j.Size, Remote: remote[page] * j.Size, Length: j.Size}
			}
			err = move(ranges)
			moved += len(ranges)
		}
		return start.outcome(moved), err
	}
	_, err := moveFor(j.warmUp())
	if err != nil {
		return outcome{}, err
	}
	return moveFor(j.Length)
}

func (j job) transferServer() (*transfer.Server, error) {
	r, err := j.reactor()
	if err != nil {
		return nil, err
	}
	return transfer.Listen(r, []string{j.listenAddr()}, transfer.ServerConfig{})
}

func (j job) transferClient(ctx context.Context) (*transfer.Client, error) {
	r, err := j.reactor()
	if err != nil {
		return nil, err
	}
	return transfer.Dial(ctx, r, []string{j.Addr}, transfer.ClientConfig{})
}

func serveTransfer(j job) (string, error) {
	server, err := j.transferServer()
	if err != nil {
		return "", err
	}
	_, err = server.Publish("buffer", j.transferBuffer(), transfer.RegionConfig{Access: conn.RemoteRead | conn.RemoteWrite})
	return server.Addrs()[0].String(), err
}

func driveTransfer(j job) (outcome, error) {
	ctx := context.Background()
	local, err := conn.Register(j.transferBuffer(), conn.LocalWrite)
	if err != nil {
		return outcome{}, err
	}
	client, err := j.transferClient(ctx)
	if err != nil {
		return outcome{}, err
	}
	remote, err := client.Open(ctx, "buffer")
	if err != nil {
		return outcome{}, err
	}
	move := remote.Read
	if j.Upload {
		move = remote.Write
	}
	return j.timeBatches(func(ranges []transfer.Range) error {
		return move(ctx, transfer.Batch{Local: local, Ranges: ranges}).Wait()
	})
}

// Over TCP a batch begins with the offsets of the server's pages. For a Read the server
// then sends the pages. For a Write the client does, and the server answers with one byte.
func serveTransferTCP(j job) (string, error) {
	memory := j.transferBuffer()
	offsets, pages := make([]byte, 8*j.Width), make([][]byte, j.Width)
	serveBatch := func(c *net.TCPConn) error {
		_, err := io.ReadFull(c, offsets)
		if err != nil {
			return err
		}
		for i := range pages {
			pages[i] = memory[binary.BigEndian.Uint64(offsets[8*i:]):][:j.Size]
		}
		if !j.Upload {
			return writeGathered(c, pages)
		}
		err = readScattered(c, pages)
		if err == nil {
			_, err = c.Write([]byte{0})
		}
		return err
	}
	return j.serveEach(func(c net.Conn) {
		defer c.Close()
		var err error
		for err == nil {
			err = serveBatch(c.(*net.TCPConn))
		}
	})
}

// writeGathered sends the pages with writev.
func writeGathered(c net.Conn, pages net.Buffers) error {
	_, err := pages.WriteTo(c)
	return err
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
		err = errors.Join(err, readErr)
		if err == nil && n == 0 {
			return io.ErrUnexpectedEOF
		}
		for n > 0 {
			filled := min(n, len(pages[0]))
			n, pages[0] = n-filled, pages[0][filled:]
			if len(pages[0]) == 0 {
				pages = pages[1:]
			}
		}
	}
	return err
}

func driveTransferTCP(j job) (outcome, error) {
	memory := j.transferBuffer()
	c, err := net.Dial("tcp", j.Addr)
	if err != nil {
		return outcome{}, err
	}
	offsets, list := make([]byte, 8*j.Width), make([][]byte, 1+j.Width)
	return j.timeBatches(func(ranges []transfer.Range) error {
		list[0] = offsets
		for i, r := range ranges {
			binary.BigEndian.PutUint64(offsets[8*i:], uint64(r.Remote))
			list[1+i] = memory[r.Local:][:r.Length]
		}
		sent, awaited := list[:1], list[1:]
		if j.Upload {
			sent, awaited = list, [][]byte{offsets[:1]}
		}
		err := writeGathered(c, sent)
		if err != nil {
			return err
		}
		return readScattered(c.(*net.TCPConn), awaited)
	})
}
