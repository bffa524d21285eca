package rdmagrpc

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// FuzzStatus checks that whatever a server sends with a failure, the call fails with its code.
func FuzzStatus(f *testing.F) {
	st, err := status.New(codes.NotFound, "gone").WithDetails(&emptypb.Empty{})
	if err != nil {
		f.Fatal(err)
	}
	remote, trailer := encodeStatus(st, nil)
	f.Add(remote.Code, remote.Message, "", first(trailer, keyDetails))
	f.Add(uint32(codes.OK), "", "long", "\x08\x00")
	f.Fuzz(func(t *testing.T, code uint32, short, long, details string) {
		want := codes.Code(code)
		if want == codes.OK {
			want = codes.Unknown
		}
		failure := &rpc.CallError{Err: &rpc.RemoteError{Code: code, Message: short}}
		got := status.Convert(callStatus(failure, rpc.Metadata{keyMessage: {long}, keyDetails: {details}}))
		if got.Code() != want || len(got.Details()) > len(details) {
			t.Errorf("code %d became %v", code, got)
		}
	})
}
