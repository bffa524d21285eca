//go:build linux

package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
)

// benchService is what every side of the gRPC rows serves, through the same generated code.
type benchService struct {
	pb.UnimplementedBenchmarkServiceServer
}

func (benchService) UnaryCall(_ context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: request.GetPayload()}, nil
}

// StreamingFromServer repeats the request's payload without end.
func (benchService) StreamingFromServer(request *pb.SimpleRequest, stream pb.BenchmarkService_StreamingFromServerServer) (err error) {
	response := &pb.SimpleResponse{Payload: request.GetPayload()}
	for err == nil {
		err = stream.Send(response)
	}
	return err
}

// StreamingCall tells the size of each message, so that only delivered ones are counted.
func (benchService) StreamingCall(stream pb.BenchmarkService_StreamingCallServer) error {
	for {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&pb.SimpleResponse{Username: strconv.Itoa(len(request.GetPayload().GetBody()))})
		}
		if err != nil {
			return err
		}
	}
}

func (j job) isNative() bool { return j.Native && j.Network == "" }

func (j job) credentials() credentials.TransportCredentials {
	if j.TLS {
		return credentials.NewTLS(j.tlsConfig())
	}
	return insecure.NewCredentials()
}

func serveGRPC(j job) (string, error) {
	if j.isNative() {
		return j.serveNative(benchService{})
	}
	ln, err := j.listenStream()
	if err != nil {
		return "", err
	}
	server := grpc.NewServer(grpc.Creds(j.credentials()))
	pb.RegisterBenchmarkServiceServer(server, benchService{})
	go func() { log.Fatal(server.Serve(ln)) }()
	return ln.Addr().String(), nil
}

func (j job) serveNative(service pb.BenchmarkServiceServer) (string, error) {
	r, err := j.reactor()
	if err != nil {
		return "", err
	}
	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{Conn: conn.Config{TLS: j.tlsConfig()}})
	pb.RegisterBenchmarkServiceServer(server, service)
	err = server.Listen(r, j.listenAddr())
	return server.Addr().String(), err
}

func (j job) dialGRPC() (grpc.ClientConnInterface, error) {
	if !j.isNative() {
		dial := func(ctx context.Context, _ string) (net.Conn, error) { return j.dialStream(ctx) }
		return grpc.NewClient("passthrough:///"+j.Addr, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(j.credentials()))
	}
	r, err := j.reactor()
	if err != nil {
		return nil, err
	}
	return rdmagrpc.Dial(context.Background(), r, j.Addr, rdmagrpc.ClientConfig{Conn: conn.Config{TLS: j.tlsConfig()}})
}

func newRequest(size int) *pb.SimpleRequest {
	return &pb.SimpleRequest{Payload: &pb.Payload{Body: noise(size)}}
}

func (j job) checkResponse(response *pb.SimpleResponse, err error) error {
	size := len(response.GetPayload().GetBody())
	if err == nil && size != j.Size {
		return fmt.Errorf("a response has %d bytes", size)
	}
	return err
}

func driveUnary(j job) (outcome, error) { return j.driveUnaryOn(j.dialGRPC) }

// driveUnaryOn has Width calls in flight on each client.
func (j job) driveUnaryOn(dial func() (grpc.ClientConnInterface, error)) (outcome, error) {
	m, request := newMeter(), newRequest(j.Size)
	for range max(1, j.Conns) {
		channel, err := dial()
		if err != nil {
			return outcome{}, err
		}
		client := pb.NewBenchmarkServiceClient(channel)
		m.repeat(j.Width, func() error { return j.checkResponse(client.UnaryCall(context.Background(), request)) })
	}
	return m.measure(j)
}

// startStream connects, and has the meter count the messages of an endless stream.
func (j job) startStream(m *meter) (pb.BenchmarkServiceClient, error) {
	channel, err := j.dialGRPC()
	if err != nil {
		return nil, err
	}
	client := pb.NewBenchmarkServiceClient(channel)
	if j.Upload {
		return client, j.startUpload(client, m)
	}
	stream, err := client.StreamingFromServer(context.Background(), newRequest(j.Size))
	if err == nil {
		m.repeat(1, func() error { return j.checkResponse(stream.Recv()) })
	}
	return client, err
}

func (j job) startUpload(client pb.BenchmarkServiceClient, m *meter) error {
	stream, err := client.StreamingCall(context.Background())
	if err != nil {
		return err
	}
	request, size := newRequest(j.Size), strconv.Itoa(j.Size)
	(&meter{failed: m.failed}).repeat(1, func() error { return stream.Send(request) })
	m.repeat(1, func() error {
		response, err := stream.Recv()
		if err == nil && response.GetUsername() != size {
			return fmt.Errorf("the server got %s bytes", response.GetUsername())
		}
		return err
	})
	return nil
}

func driveGRPCStream(j job) (outcome, error) {
	m := newMeter()
	_, err := j.startStream(m)
	if err != nil {
		return outcome{}, err
	}
	return m.measure(j)
}

// driveBesideStream times small calls on the client that carries a stream. They start by the
// clock and not after one another, or a side would be asked least while it answers worst.
func driveBesideStream(j job) (outcome, error) {
	const (
		interval = 2 * time.Millisecond
		// A call that is not answered counts as taking this long.
		giveUp = 2 * time.Second
	)
	m := newMeter()
	client, err := j.startStream(m)
	if err == nil {
		err = m.waitForOperations(j.warmUp(), 1)
	}
	if err != nil {
		return outcome{}, err
	}
	var calls sync.WaitGroup
	times, request := make([]time.Duration, 1+2*j.Length/interval), newRequest(smallSize)
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for i := range times {
		<-ticker.C
		calls.Go(func() {
			start := time.Now()
			ctx, cancel := context.WithTimeout(context.Background(), giveUp)
			defer cancel()
			_, err := client.UnaryCall(ctx, request)
			times[i] = min(time.Since(start), giveUp)
			if status.Code(err) != codes.DeadlineExceeded {
				m.check(err)
			}
		})
	}
	calls.Wait()
	slices.Sort(times)
	// A stream that had stopped would flatter the calls.
	return outcome{P99: times[len(times)*99/100]}, m.waitForOperations(0, 1)
}
