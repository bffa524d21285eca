//go:build linux && !release

package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/tests/internal/localtls"
)

// Every side of these rows runs the same generated stubs and the same service.
func init() {
	register := func(name string, serve func(job) (string, error), dial dialFunc) {
		kinds[name], kinds[name+"-tls"] = ends{serve, dial.driveUnary}, ends{serve, dial.driveUnary}
		kinds[name+"-stream"] = ends{serve, dial.driveStream}
	}
	register("native", serveNative, dialNative)
	register("stock", serveStock, dialStock)
	register("drpc", serveDRPC, dialDRPC)

	add := func(name, unit string, target float64, ours, peer string, width int, peerName string) {
		rows = append(rows, row{name: name, unit: unit, target: target, peerName: peerName, unreleased: true,
			ours: job{Kind: ours, Size: smallSize, Width: width}, peer: pair(job{Kind: peer, Size: smallSize, Width: width})})
	}
	add("native-rate", "calls/s", 5, "native", "stock", concurrency, "grpc-go over TCP")
	add("native-rtt", microseconds, 0.4, "native", "stock", 1, "grpc-go over TCP")
	add("native-tls", "calls/s", 4, "native-tls", "stock-tls", concurrency, "grpc-go over TCP with TLS")
	add("native-stream", "messages/s", 1.5, "native-stream", "stock-stream", 1, "grpc-go over TCP")
	add("native-drpc", microseconds, 1, "native", "drpc", 1, "storj.io/drpc over TCP")
}

// benchService adds a stream that repeats its request's payload without end.
type benchService struct{ grpcEcho }

func (benchService) StreamingFromServer(request *pb.SimpleRequest, stream pb.BenchmarkService_StreamingFromServerServer) error {
	for response := (&pb.SimpleResponse{Payload: request.GetPayload()}); ; {
		if err := stream.Send(response); err != nil {
			return err
		}
	}
}

// tlsConfig is nil unless the job's kind has TLS.
func (j job) tlsConfig() *tls.Config {
	if !strings.HasSuffix(j.Kind, "-tls") {
		return nil
	}
	return localtls.Config()
}

func serveNative(j job) (string, error) {
	r, err := j.reactor()
	if err != nil {
		return "", err
	}
	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{Conn: conn.Config{TLS: j.tlsConfig()}})
	pb.RegisterBenchmarkServiceServer(server, benchService{})
	err = server.Listen(r, j.listenAddr())
	return server.Addr().String(), err
}

func dialNative(j job) (grpc.ClientConnInterface, error) {
	r, err := j.reactor()
	if err != nil {
		return nil, err
	}
	return rdmagrpc.Dial(context.Background(), r, j.Addr, rdmagrpc.ClientConfig{Conn: conn.Config{TLS: j.tlsConfig()}})
}

func (j job) stockCredentials() credentials.TransportCredentials {
	if config := j.tlsConfig(); config != nil {
		return credentials.NewTLS(config)
	}
	return insecure.NewCredentials()
}

func serveStock(j job) (string, error) {
	ln, err := net.Listen("tcp", j.listenAddr())
	if err != nil {
		return "", err
	}
	server := grpc.NewServer(grpc.Creds(j.stockCredentials()))
	pb.RegisterBenchmarkServiceServer(server, benchService{})
	go func() { _ = server.Serve(ln) }()
	return ln.Addr().String(), nil
}

func dialStock(j job) (grpc.ClientConnInterface, error) {
	return grpc.NewClient("passthrough:///"+j.Addr, grpc.WithNoProxy(), grpc.WithTransportCredentials(j.stockCredentials()))
}

type dialFunc func(job) (grpc.ClientConnInterface, error)

func (j job) request() *pb.SimpleRequest {
	return &pb.SimpleRequest{Payload: &pb.Payload{Body: make([]byte, j.Size)}}
}

func (j job) checkResponse(response *pb.SimpleResponse, err error) error {
	if size := len(response.GetPayload().GetBody()); err == nil && size != j.Size {
		return fmt.Errorf("a response has %d bytes", size)
	}
	return err
}

func (dial dialFunc) driveUnary(j job) (outcome, error) {
	channel, err := dial(j)
	if err != nil {
		return outcome{}, err
	}
	client, request := pb.NewBenchmarkServiceClient(channel), j.request()
	return newMeter().repeat(j.Width, func() error {
		return j.checkResponse(client.UnaryCall(context.Background(), request))
	}).measure(j.Length)
}

func (dial dialFunc) driveStream(j job) (outcome, error) {
	channel, err := dial(j)
	if err != nil {
		return outcome{}, err
	}
	stream, err := pb.NewBenchmarkServiceClient(channel).StreamingFromServer(context.Background(), j.request())
	if err != nil {
		return outcome{}, err
	}
	return newMeter().repeat(1, func() error { return j.checkResponse(stream.Recv()) }).measure(j.Length)
}
