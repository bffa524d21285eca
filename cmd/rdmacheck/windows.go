package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func (c *client) checkWindows(ctx context.Context) (string, error) {
	if !c.local.Windows && !c.remote.Windows {
		return "", c.unclaimed(false, false)
	}
	m, err := c.register(ctx)
	if err != nil {
		return "", err
	}
	var tried []string
	if c.local.Windows {
		err := c.lendWindow(ctx, m)
		if err != nil {
			return "", wrap("this host's window", err)
		}
		tried = append(tried, "lent from here")
	}
	if c.remote.Windows {
		invalidate := c.local.SendInvalidate && c.remote.SendInvalidate
		err := c.borrowWindow(ctx, m, invalidate)
		if err != nil {
			return "", wrap("the server's window", err)
		}
		tried = append(tried, "lent by the server")
		if invalidate {
			tried = append(tried, "invalidated by a Send")
		}
		tried = append(tried, "refused once revoked")
	}
	return strings.Join(tried, ", "), nil
}

// windowSize is how much to lend on a device.
func (e endpoint) windowSize() int {
	if e.WindowSize > 0 {
		return min(e.WindowSize, sharedSize)
	}
	return sharedSize
}

// lendWindow lets the server Read and Write through a window on memory that it
// cannot reach otherwise.
func (c *client) lendWindow(ctx context.Context, m *memory) error {
	var w *conn.Window
	lent := m.local.Slice(4096, c.local.windowSize())
	err := c.await(ctx, 0, func(ctx context.Context) (err error) {
		w, err = c.control.Lend(ctx, lent, conn.RemoteRead|conn.RemoteWrite)
		return err
	})
	if err == nil {
		err = beRead(ctx, c.control, lent.Bytes(), w.Descriptor())
	}
	if err == nil {
		err = beWritten(ctx, c.control, lent.Bytes(), w.Descriptor())
	}
	if err == nil {
		err = c.await(ctx, 0, w.Revoke)
	}
	return err
}

// borrowWindow has a connection of its own, because its last Read must end it.
func (c *client) borrowWindow(ctx context.Context, m *memory, invalidate bool) error {
	l, err := c.dial(ctx, serviceControl, nil)
	if err != nil {
		return err
	}
	defer l.drop()
	size := c.remote.windowSize()
	_, err = l.call(ctx, request{Op: opScratch, Size: size, Private: true})
	if err != nil {
		return err
	}
	borrow := func() (conn.Descriptor, error) {
		a, err := l.call(ctx, request{Op: opLend})
		if err == nil {
			err = write(ctx, l, m.local, a.Memory, size, span{0, size})
		}
		if err == nil {
			err = read(ctx, l, m.local, a.Memory, size, span{0, size})
		}
		return a.Memory, err
	}
	window, err := borrow()
	if err == nil && invalidate {
		_, err = l.callWith(ctx, request{Op: opRevoked}, conn.Op{Invalidate: true, Remote: window})
		if err != nil {
			return wrap("Send with Invalidate", err)
		}
		window, err = borrow()
	}
	if err == nil {
		_, err = l.call(ctx, request{Op: opRevoke})
	}
	if err != nil {
		return err
	}
	err = l.do(ctx, conn.Op{Kind: conn.OpRead, Local: []conn.Slice{m.local.Slice(0, size)}, Remote: window})
	if err == nil {
		return errors.New("it could still be Read after it was revoked")
	}
	if !errors.Is(err, verbs.ErrAccess) {
		return fmt.Errorf("a Read after it was revoked failed, but not for lack of access: %w", err)
	}
	return nil
}
