//go:build linux

package rdmagrpc_test

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// cable relays TCP connections, and carries nothing while it is locked.
type cable struct{ sync.RWMutex }

type cableWriter struct {
	*cable
	to net.Conn
}

func (w cableWriter) Write(p []byte) (int, error) {
	w.RLock()
	defer w.RUnlock()
	return w.to.Write(p)
}

func (c *cable) lay(t *testing.T, to string) (addr string) {
	ln, err := net.Listen("tcp", anyPort)
	must(t, err)
	context.AfterFunc(t.Context(), func() { _ = ln.Close() })
	relay := func(from, to net.Conn) {
		_, _ = io.Copy(cableWriter{c, to}, from)
		_ = to.Close()
	}
	go func() {
		for near, err := ln.Accept(); err == nil; near, err = ln.Accept() {
			far, err := net.Dial("tcp", to)
			if err == nil {
				go relay(near, far)
				go relay(far, near)
			} else {
				_ = near.Close()
			}
		}
	}()
	return ln.Addr().String()
}

func TestCallsAvoidASuspendedConnectionWhoseStreamSurvives(t *testing.T) {
	r, resuming := newReactor(t, reactor.Config{}), conn.Config{Resume: patience}
	s := service{duplex: func(stream pb.TestService_FullDuplexCallServer) error {
		request, _ := stream.Recv()
		return stream.Send(&pb.StreamingOutputCallResponse{Payload: request.GetPayload()})
	}}
	var link cable
	far := link.lay(t, serve(t, r, anyPort, rdmagrpc.ServerConfig{Conn: resuming}, s.register).Addr().String())
	near := serve(t, r, anyPort, rdmagrpc.ServerConfig{}, s.register).Addr().String()
	channel := connect(t, r, far, rdmagrpc.ClientConfig{Conn: resuming})
	client := pb.NewTestServiceClient(channel)
	stream, err := client.FullDuplexCall(patient(t))
	must(t, err)

	link.Lock()
	repair := sync.OnceFunc(link.Unlock)
	defer repair()
	must(t, stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: []byte("across")}}))
	until(t, "the break is noticed", func() bool { return len(channel.Ready()) == 0 })
	must(t, channel.Update(far+","+near))
	var p peer.Peer
	must(t, unaryError(patient(t), client, grpc.Peer(&p)))
	if p.Addr.String() != near {
		t.Errorf("%v answered during its break", p.Addr)
	}

	must(t, channel.Update(far))
	waiting := make(chan error, 1)
	go func() { waiting <- unaryError(context.Background(), client) }()
	repair()
	must(t, receive(t, waiting))
	got, recvErr := stream.Recv()
	if string(got.GetPayload().GetBody()) != "across" {
		t.Errorf("the stream gave %v, %v", got, recvErr)
	}
}
