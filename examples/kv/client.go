package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// client may be used from many goroutines.
type client struct{ calls *rpc.Client }

func dial(ctx context.Context, r *reactor.Reactor, addr string) (client, error) {
	calls, err := rpc.Dial(ctx, r, addr, rpc.ClientConfig{})
	return client{calls}, err
}

func (c client) put(ctx context.Context, key string, value []byte) error {
	if err := checkKey(key); err != nil {
		return err
	}
	_, err := c.calls.Call(ctx, methodPut, putRequest(key, value))
	return err
}

// get also tells whether the value came by Read.
func (c client) get(ctx context.Context, key string) (value []byte, byRead bool, err error) {
	reply, err := c.calls.Do(ctx, rpc.Call{Method: methodGet, Body: []byte(key)})
	switch {
	case err != nil:
		return nil, false, err
	case len(reply.Body) == 0 || reply.Body[0] > replyLease:
		return nil, false, errors.New("the server sent neither a value nor a lease")
	case reply.Body[0] == replyValue:
		return reply.Body[1:], false, nil
	}
	l, err := parseLease(reply.Body[1:])
	if err == nil {
		value, err = c.fetch(ctx, reply.Conn, l)
	}
	return value, true, err
}

// fetch Reads a leased value, on the connection that brought the lease.
func (c client) fetch(ctx context.Context, from *conn.Conn, l lease) ([]byte, error) {
	sink, err := conn.Register(make([]byte, l.Memory.Length), sinkAccess(from))
	if err != nil {
		return nil, err
	}
	defer sink.Close()
	if err := from.Read(ctx, l.Memory, 0, sink.All()); err != nil {
		// Releasing under a Read that is still going could end the connection, so
		// the lease is left to lapse.
		return nil, fmt.Errorf("reading the value: %w", err)
	}
	// Had the lease lapsed, the memory and its key might be another value's by now.
	if _, err := c.calls.Call(ctx, methodRelease, l.ID[:]); err != nil {
		return nil, err
	}
	// The server may have the sink's key, so the value is safe only once that is void.
	if err := sink.Release(ctx); err != nil {
		return nil, err
	}
	return sink.Bytes(), nil
}

// sinkAccess is the least that lets a Read land. An iWARP adapter takes the answer
// to a Read as if the peer wrote it.
func sinkAccess(c *conn.Conn) conn.Access {
	if c.Info().Capabilities.ReadNeedsRemoteWrite {
		return conn.RemoteWrite
	}
	return conn.LocalWrite
}

func (c client) delete(ctx context.Context, key string) error {
	_, err := c.calls.Call(ctx, methodDelete, []byte(key))
	return err
}

func (c client) stats(ctx context.Context) (s stats, err error) {
	reply, err := c.calls.Call(ctx, methodStats, nil)
	if err == nil {
		err = json.Unmarshal(reply, &s)
	}
	return s, err
}
