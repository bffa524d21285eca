//go:build linux && (netns || rdmavm)

package network

import (
	"bytes"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
)

// A transfer moves data from or to a's memory, and returns a function that waits
// for that and checks the bytes.
type transfer struct {
	name          string
	readThreshold int
	start         func(t *testing.T, a, b bed.End, data []byte) (wait func() error)
}

var (
	write     = transfer{name: "write", start: oneSided(conn.OpWrite, 1)}
	read      = transfer{name: "read", start: oneSided(conn.OpRead, 1)}
	split     = transfer{name: "split-message", readThreshold: -1, start: messages(1)}
	lent      = transfer{name: "lent-message", start: messages(1)}
	transfers = []transfer{
		write, read, split, lent,
		{name: "queued-writes", start: oneSided(conn.OpWrite, 1024)},
		{name: "queued-reads", start: oneSided(conn.OpRead, 1024)},
		{name: "queued-messages", start: messages(4096)},
	}
)

// config has room to queue any transfer at once. Zero means the default timeouts.
func (tr transfer) config(timeout time.Duration) conn.Config {
	return conn.Config{MaxBacklog: 1 << 30, ReadThreshold: tr.readThreshold, HeartbeatTimeout: timeout, StallTimeout: timeout}
}

// oneSided cuts the data into a number of Reads or Writes.
func oneSided(kind conn.OpKind, parts int) func(*testing.T, bed.End, bed.End, []byte) func() error {
	return func(t *testing.T, a, b bed.End, data []byte) func() error {
		sink := make([]byte, len(data))
		ours, theirs := data, sink
		if kind == conn.OpRead {
			ours, theirs = sink, data
		}
		local := bed.Register(t, ours, conn.LocalWrite)
		remote, err := b.Describe(bed.Context(t), bed.Register(t, theirs, conn.RemoteRead|conn.RemoteWrite).All())
		bed.Must(t, err)
		ops, size, results := make([]conn.Op, parts), len(data)/parts, make(chan error, 2*parts)
		for i := range ops {
			ops[i] = conn.Op{
				Kind: kind, Local: []conn.Slice{local.Slice(i*size, size)}, Remote: remote, Offset: uint64(i * size),
				Done: func(err error) { results <- err },
			}
		}
		bed.Must(t, a.Post(append(ops, conn.Op{Kind: conn.OpSend, Header: []byte("done"), Fence: true})...))
		return func() error {
			_, err := receive(b)
			for range parts {
				failure := <-results
				if failure != nil {
					err = failure
				}
			}
			if err == nil && !bytes.Equal(sink, data) {
				return errors.New("the bytes differ")
			}
			return err
		}
	}
}

// messages cuts the data into a number of messages.
func messages(parts int) func(*testing.T, bed.End, bed.End, []byte) func() error {
	return func(t *testing.T, a, b bed.End, data []byte) func() error {
		size := len(data) / parts
		for i := range parts {
			bed.Must(t, a.Send(data[i*size:][:size]))
		}
		return func() error {
			for i := range parts {
				got, err := receive(b)
				if err != nil {
					return err
				} else if !bytes.Equal(got, data[i*size:][:size]) {
					return fmt.Errorf("message %d differs", i)
				}
			}
			return nil
		}
	}
}

func receive(e bed.End) ([]byte, error) {
	const patience = 2 * time.Minute
	select {
	case message := <-e.Messages:
		return message, nil
	case <-e.Done():
		return nil, fmt.Errorf("the connection ended: %w", e.Err())
	case <-time.After(patience):
		return nil, fmt.Errorf("no message came within %v", patience)
	}
}

// complete waits for transfers on a pair, and names both ends' errors if one fails.
func complete(t *testing.T, p *bed.Pair, waits ...func() error) {
	t.Helper()
	for _, wait := range waits {
		err := wait()
		if err != nil {
			t.Fatalf("%v\nclient: %v\nserver: %v", err, p.Client.Err(), p.Server.Err())
		}
	}
}
