//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

// A handler's context is made when it is first looked at, and must not show when that was.
func TestContextIsTheSameWheneverItIsFirstUsed(t *testing.T) {
	type key struct{}
	base := func(*conn.Conn) context.Context { return context.WithValue(context.Background(), key{}, "kept") }
	b := newBed(t, rpc.ServerConfig{ConnContext: base}, rpc.ClientConfig{})
	for _, cause := range []error{rpc.ErrAnswered, context.Canceled} {
		ctx, cancel := context.WithCancel(testbed.Context(t))
		result := start(ctx, b.client, rpc.Call{Method: "hold"})
		request := testbed.Receive(t, b.held)
		early, late := request.Context(), request.Context()
		child, stop := context.WithCancel(early)
		testbed.Must(t, child.Err())
		if errors.Is(cause, rpc.ErrAnswered) {
			testbed.Must(t, request.Reply(nil))
		} else {
			cancel()
		}
		testbed.Receive(t, result)
		// This call may take over what the last has left.
		next := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
		successor := testbed.Receive(t, b.held)
		for name, each := range map[string]context.Context{"early": early, "child": child, "late": late} {
			_, limited := each.Deadline()
			if !errors.Is(context.Cause(each), cause) || !limited || each.Value(key{}) != "kept" {
				t.Errorf("the %s context has the cause %v, a deadline %v and the value %v; want %v", name, context.Cause(each), limited, each.Value(key{}), cause)
			}
		}
		testbed.Must(t, errors.Join(successor.Context().Err(), successor.Reply(nil)))
		expectReply(t, next, nil)
		stop()
		cancel()
	}
}
