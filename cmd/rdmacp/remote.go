//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/gob"
	"errors"
	"flag"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// clientFlags are those of get and ls.
type clientFlags struct {
	*flag.FlagSet
	options  *cli.Options
	addrs    addressList
	security tlsFlags
	timeout  time.Duration
}

func newClientFlags(form string) *clientFlags {
	f := new(clientFlags)
	f.FlagSet, f.options = cli.NewFlags(form, usage)
	f.options.Confirmed = true
	f.Var(&f.addrs, "addr", "the server's addresses, a list of `HOST:PORT` (default "+defaultAddr+")")
	f.DurationVar(&f.timeout, "timeout", 10*time.Second, "give up after this `DURATION` without a link")
	f.security.define(f.FlagSet, "use TLS, and trust a server whose certificate is signed by one in this PEM `FILE`")
	return f
}

// run connects to the server, and calls work.
func (f *clientFlags) run(ctx context.Context, work func(*remote) error) error {
	if f.timeout <= 0 {
		return cmdline.Usagef("-timeout is %v; use a positive duration", f.timeout)
	}
	tlsConfig, err := f.security.config()
	if err != nil {
		return err
	}
	err = f.options.Run(ctx, func(r *reactor.Reactor) error {
		dialling, cancel := context.WithTimeout(ctx, f.timeout)
		defer cancel()
		c, err := transfer.Dial(dialling, r, f.addrs.orDefault(), transfer.ClientConfig{OutageTimeout: f.timeout, Conn: conn.Config{TLS: tlsConfig}})
		if errors.Is(err, conn.ErrTLS) {
			return fmt.Errorf("%w; check -cert, -key and -ca at both ends", err)
		}
		if err != nil {
			return err
		}
		defer func() {
			// The server then frees what it holds for us at once.
			_ = c.Close()
			select {
			case <-c.Done():
			case <-time.After(farewellLimit):
			}
		}()
		return work(&remote{client: c, word: rand.Text()})
	})
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return err
}

// farewellLimit bounds the wait for the links to close.
const farewellLimit = 500 * time.Millisecond

// remote makes the requests of protocol.go.
type remote struct {
	client *transfer.Client
	word   string
}

// buffer is memory for one answer after another. With no remote right it is safe from
// every peer. An iWARP adapter cannot Read into such memory, and so uses messages.
type buffer struct{ region *conn.Region }

func (b *buffer) grow(size int) (err error) {
	if b.region != nil && len(b.region.Bytes()) >= size {
		return nil
	}
	b.close()
	b.region, err = conn.Register(make([]byte, size+size/8+1), conn.LocalWrite)
	return err
}

func (b *buffer) close() {
	if b.region != nil {
		_ = b.region.Close()
	}
}

// ask returns an answer of up to limit bytes, which lasts until the buffer's next use. wait
// gets the batch that reads it.
func (r *remote) ask(ctx context.Context, into *buffer, verb, argument string, limit int, wait func(*transfer.Transfer) error) ([]byte, error) {
	request := r.word + "/" + verb + "/" + argument
	region, err := r.client.Open(ctx, request)
	if err != nil {
		return nil, explain(err)
	}
	defer region.Close()
	size := region.Size()
	if size > limit {
		return nil, errDamaged
	}
	err = into.grow(size)
	if err == nil {
		err = wait(region.Read(ctx, transfer.Batch{Local: into.region, Ranges: []transfer.Range{{Length: size}}, Notice: []byte(request)}))
	}
	if err != nil {
		return nil, explain(err)
	}
	return unseal(into.region.Bytes()[:size])
}

// explain leaves out the request, which means nothing to a user.
func explain(err error) error {
	switch {
	case errors.Is(err, transfer.ErrWithdrawn):
		return errors.New("the server has stopped")
	case errors.Is(err, transfer.ErrRestarted):
		return errors.New("the server has restarted")
	case errors.Unwrap(err) != nil:
		return errors.Unwrap(err)
	}
	return err
}

func (r *remote) manifest(ctx context.Context, verb, name string) (m manifest, err error) {
	if len(name) > maxArgument {
		return nil, cmdline.Usagef("a NAME has up to %d bytes; name a folder above it", maxArgument)
	}
	var into buffer
	defer into.close()
	answer, err := r.ask(ctx, &into, verb, name, maxManifest, (*transfer.Transfer).Wait)
	if errors.Is(err, transfer.ErrNotFound) {
		return nil, fmt.Errorf("the server has no file %q; rdmacp ls lists what it has", name)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", printable(cmp.Or(name, "the list")), err)
	}
	if gob.NewDecoder(bytes.NewReader(answer)).Decode(&m) != nil {
		return nil, errDamaged
	}
	return m, nil
}
