package main

import (
	"context"
	"encoding/binary"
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

// put may go on reading the value for a moment after it has failed.
func (c client) put(ctx context.Context, key string, value []byte) error {
	err := checkKey(key)
	if err != nil {
		return err
	}
	if len(value) < largeValue {
		_, err = c.calls.Call(ctx, methodPut, putRequest(key, value))
		return err
	}
	source, err := conn.Register(value, 0)
	if err != nil {
		return err
	}
	defer source.Close()
	_, err = c.calls.Do(ctx, rpc.Call{Method: methodPut, Body: putRequest(key, nil), Source: source.All()})
	return err
}

// get also tells whether the value came beside the call. It asks again for as long as the
// value is larger than the buffer that it has offered, which at first is none.
func (c client) get(ctx context.Context, key string) (value []byte, beside bool, err error) {
	var buffer []byte
	for {
		reply, err := c.getInto(ctx, key, buffer)
		switch {
		case err != nil:
			return nil, false, err
		case len(reply.Body) > 0 && reply.Body[0] == replyValue:
			return reply.Body[1:], false, nil
		case len(reply.Body) == 1 && reply.Body[0] == replyWritten:
			return buffer[:reply.Written], true, nil
		case len(reply.Body) != 5 || reply.Body[0] != replySize:
			return nil, false, errors.New("the server sent neither a value nor its size")
		}
		size := binary.BigEndian.Uint32(reply.Body[1:])
		if size > maxValue || int(size) <= len(buffer) {
			return nil, false, fmt.Errorf("the server asks for a buffer of %d bytes; it had %d, and the limit is %d", size, len(buffer), maxValue)
		}
		buffer = make([]byte, size)
	}
}

func (c client) getInto(ctx context.Context, key string, buffer []byte) (rpc.Reply, error) {
	call := rpc.Call{Method: methodGet, Body: []byte(key)}
	if len(buffer) > 0 {
		region, err := conn.Register(buffer, conn.LocalWrite)
		if err != nil {
			return rpc.Reply{}, err
		}
		defer region.Close()
		call.Buffer = region.All()
	}
	return c.calls.Do(ctx, call)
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
