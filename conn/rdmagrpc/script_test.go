//go:build linux

package rdmagrpc_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// The limits are low, so that scripts reach them.
const scriptMaxRecv, scriptMaxSend = 400_000, 500_000

// script is one call: what its client and its handler do.
type script struct {
	method string
	// caller is how the client treats the method. Nil means Invoke.
	caller   *grpc.StreamDesc
	metadata metadata.MD
	options  []grpc.CallOption
	requests [][]byte
	steps    []step
	result   error
	// cancel means that the handler ends by waiting for the client to give up.
	cancel bool
	// racy means that the client stops the call part of the way, so that it is open how far
	// the handler gets and whether its trailer arrives.
	racy bool
	// sameStats means that the handler ends the call, so that it is not open what a stats
	// handler sees of it.
	sameStats bool
}

type step struct {
	op       string
	body     []byte
	metadata metadata.MD
}

var shapes = []grpc.StreamDesc{
	{StreamName: "Unary"},
	{StreamName: "Upload", ClientStreams: true},
	{StreamName: "Download", ServerStreams: true},
	{StreamName: "Both", ClientStreams: true, ServerStreams: true},
}

type generator struct{ *rand.Rand }

func oneOf[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

func (g generator) sometimes(n int) bool { return g.IntN(n) == 0 }

func (g generator) bytes(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(g.Uint32())}).Read(b)
	return b
}

func (g generator) body() []byte {
	if g.sometimes(20) {
		return g.bytes(oneOf(g, 70_000, 280_000))
	}
	return g.bytes(oneOf(g, 0, 1, 64, 5000))
}

func (g generator) metadata() metadata.MD {
	md := metadata.MD{}
	for range g.IntN(4) {
		key := oneOf(g, "a", "b.c_d-1", "x-bin", "x-bin", "te", "grpc-timeout", "token")
		switch key {
		case "x-bin":
			md.Append(key, string(g.bytes(g.IntN(40))))
		default:
			md.Append(key, oneOf(g, "", "one", "two, three", "%41"))
		}
	}
	return md
}

func (g generator) result() error {
	st := status.New(oneOf(g, codes.Code(1+g.IntN(16)), codes.Code(1+g.IntN(16)), 99),
		"script"+oneOf(g, "", " \t\r\n%é☺", " bad \xff\xfe", strings.Repeat("é", 3000)))
	switch g.IntN(12) {
	case 0:
		return errors.New("script: a plain error")
	case 1:
		return fmt.Errorf("script: %w", oneOf(g, context.Canceled, context.DeadlineExceeded, st.Err()))
	case 2, 3:
		return st.Err()
	case 4:
		st, _ = status.New(st.Code(), "script with details").WithDetails(wrapperspb.Bytes(g.bytes(30)), wrapperspb.Int32(g.Int32()))
		return st.Err()
	}
	return nil
}

func newScript(seed int) *script {
	g := generator{rand.New(rand.NewPCG(uint64(seed), 0))}
	shape := &shapes[g.IntN(len(shapes))]
	s := &script{method: "/test.Script/" + shape.StreamName, caller: shape, metadata: g.metadata(), result: g.result()}
	unary := shape == &shapes[0]
	switch {
	case g.sometimes(20):
		s.method = oneOf(g, "/test.Script/Missing", "/test.Missing/Unary", "/malformed", "malformed")
	case g.sometimes(4):
		// The two ends disagree on the method's shape, as with a proxy.
		s.caller = &shapes[oneOf(g, 0, 3)]
	}
	requests, replies := 1, 1
	if s.caller.ClientStreams && !unary {
		requests = oneOf(g, 1, 1, g.IntN(6))
	}
	if !unary && (shape.ServerStreams || g.sometimes(5)) {
		replies = g.IntN(6)
	}
	for range requests {
		s.requests = append(s.requests, g.body())
	}
	s.steps = g.steps(unary, requests, replies)
	s.racy = !s.caller.ServerStreams && replies > 1
	s.cancel = s.caller.ServerStreams && s.caller == shape && s.method == "/test.Script/"+shape.StreamName && g.sometimes(8)
	if s.caller == &shapes[0] {
		s.caller = nil
	}
	if g.sometimes(5) {
		s.options = append(s.options, grpc.PerRPCCredentials(oneOf[credentials.PerRPCCredentials](g,
			token{key: "token"}, token{key: "A"}, constant{"host": "elsewhere"}, constant{"a": "caf\u00e9\tnoir", "x-bin": "\x00"})))
	}
	if g.sometimes(5) {
		s.options = append(s.options, grpc.CallAuthority(oneOf(g, "alias.test", "alias.test:443", "fleet.test:1")))
	}
	if g.sometimes(5) {
		s.options = append(s.options, grpc.UseCompressor(gzip.Name))
	}
	if g.sometimes(5) {
		s.options = append(s.options, grpc.CallContentSubtype(oneOf(g, "proto", jsonCodec{}.Name())))
	}
	// Of two faults in one call, it is open which is reported.
	if !s.cancel && !s.racy && s.method != "malformed" {
		// Here the server knows that a streaming handler has a unary caller, and holds it to one reply.
		s.sameStats = s.method == "/test.Script/"+shape.StreamName && (s.caller != nil || unary)
		g.addTrouble(s)
	}
	return s
}

// constant is per-call credentials with fixed metadata, which gRPC's client does not check.
type constant map[string]string

func (constant) RequireTransportSecurity() bool { return false }

func (c constant) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return c, nil
}

func (g generator) steps(unary bool, requests, replies int) (steps []step) {
	for range g.IntN(5) {
		steps = append(steps, step{op: oneOf(g, "set header", "send header", "set trailer"), metadata: g.metadata()})
	}
	for range replies {
		steps = append(steps, step{op: "send", body: g.body()})
	}
	for range g.IntN(requests + 2) {
		if !unary {
			steps = append(steps, step{op: "receive"})
		}
	}
	g.Shuffle(len(steps), func(i, j int) { steps[i], steps[j] = steps[j], steps[i] })
	return steps
}

func (g generator) addTrouble(s *script) {
	trouble := g.IntN(30)
	// Where the transport refuses a call, each implementation has its own point of doing so.
	s.sameStats = s.sameStats && trouble != 2 && trouble != 6 && trouble != 7
	switch trouble {
	case 0:
		s.options, s.result, s.racy = append(s.options, grpc.MaxCallRecvMsgSize(100)), nil, true
	case 1:
		if s.caller == nil {
			s.options, s.racy = append(s.options, grpc.MaxCallSendMsgSize(100)), true
		}
	case 2:
		if s.caller == nil && s.method == "/test.Script/Unary" {
			s.requests[0] = g.bytes(scriptMaxRecv + 1)
		}
	case 3:
		for i := range s.steps {
			if s.steps[i].op == "send" && g.sometimes(2) {
				s.steps[i].body = g.bytes(scriptMaxSend + 1)
			}
		}
	case 4:
		s.metadata.Append(oneOf(g, "no spaces", "text", "te"), "\x00")
	case 5:
		s.metadata["a"], s.metadata["A"] = []string{"alice"}, []string{"mallory"}
	case 6:
		s.metadata.Append(oneOf(g, "host", "connection"), oneOf(g, []string{"one"}, []string{"one", "two"})...)
	case 7:
		s.options = append(s.options, grpc.PerRPCCredentials(oneOf(g, constant{"a": "one\r\nb: two"}, constant{"no spaces": ""}, constant{"a": "\x7f"})))
	case 8:
		s.options = append(s.options, grpc.CallAuthority("stranger.test"))
	case 9:
		failure := oneOf(g, errors.New("no token"), status.Error(codes.NotFound, "no token"), status.Error(codes.Unavailable, "no token"))
		s.options = append(s.options, grpc.PerRPCCredentials(oneOf(g, token{key: "a", secure: true}, token{err: failure})))
	}
}
