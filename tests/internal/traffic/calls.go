//go:build linux

package traffic

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/echo"
)

// callerMemory is what a handler of either layer has of its caller's.
type callerMemory interface {
	SourceSize() int
	Pull(offset int, into conn.Slice) error
	Push(offset int, from ...conn.Slice) error
}

// copyBack moves the caller's Source to its Buffer, through a block that it reuses at once.
func copyBack(caller callerMemory) error {
	const blockSize = 100_000
	size := caller.SourceSize()
	block, err := conn.Register(make([]byte, max(1, min(size, blockSize))), conn.LocalWrite)
	if err != nil {
		return err
	}
	defer block.Close()
	for offset := 0; offset < size && err == nil; offset += blockSize {
		part := block.Slice(0, min(blockSize, size-offset))
		err = caller.Pull(offset, part)
		if err == nil {
			err = caller.Push(offset, part)
		}
		clear(block.Bytes())
	}
	return err
}

// callClient makes an ordinary call beside each bulk call.
type callClient struct {
	call func(ctx context.Context, b []byte) ([]byte, error)
	// bulk returns when the memory is free.
	bulk  func(ctx context.Context, source, buffer conn.Slice) (written int, err error)
	close func() error
	// memory has the Source and then the Buffer, which is zero between calls.
	memory *conn.Region
}

func (c *callClient) Exchange(ctx context.Context, b []byte) error {
	return together(func() error {
		got, err := c.call(ctx, b)
		return compare("a call", b, got, err)
	}, func() error { return c.exchangeBulk(ctx, b) })
}

func (c *callClient) exchangeBulk(ctx context.Context, b []byte) (err error) {
	if c.memory == nil {
		c.memory, err = conn.Register(make([]byte, 2*MaxSize), conn.LocalWrite)
		if err != nil {
			return err
		}
	}
	source, buffer := c.memory.Slice(0, len(b)), c.memory.Slice(MaxSize, len(b))
	if slices.Max(buffer.Bytes()) != 0 {
		return fmt.Errorf("%w: a Buffer was written after its call", ErrCorrupt)
	}
	defer clear(buffer.Bytes())
	copy(source.Bytes(), b)
	written, err := c.bulk(ctx, source, buffer)
	return compare("a bulk call", b, buffer.Bytes()[:written], err)
}

func (c *callClient) Close() error {
	if c.memory == nil {
		return c.close()
	}
	return errors.Join(c.close(), c.memory.Close())
}

func serveCalls(r *reactor.Reactor, addr string, cfg conn.Config, _ bool) (Server, error) {
	reply := func(r rpc.Request) { _ = r.Reply(r.Body()) }
	server, err := rpc.Listen(r, addr, rpc.ServerConfig{Conn: cfg, Methods: map[string]rpc.Handler{
		"0": rpc.OnLoop(reply), "1": rpc.OnWorker(reply), "2": rpc.OnGoroutine(reply),
		"bulk": rpc.OnWorker(func(r rpc.Request) {
			err := copyBack(r)
			if err != nil {
				_ = r.Fail(err)
				return
			}
			_ = r.Reply(nil)
		}),
	}})
	if err != nil {
		return Server{}, err
	}
	return Server{server.Addr().String(), server.Shutdown}, nil
}

func dialCalls(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config) (Client, error) {
	client, err := rpc.Dial(ctx, r, addr, rpc.ClientConfig{Conn: cfg})
	if err != nil {
		return nil, err
	}
	return &callClient{
		call: func(ctx context.Context, b []byte) ([]byte, error) { return client.Call(ctx, fmt.Sprint(b[0]%3), b) },
		bulk: func(ctx context.Context, source, buffer conn.Slice) (int, error) {
			reply, err := client.Do(ctx, rpc.Call{Method: "bulk", Source: source, Buffer: buffer})
			inFlight, busy := errors.AsType[*conn.InFlightError](err)
			if busy {
				<-inFlight.Done
			}
			if err != nil {
				return 0, err
			}
			return reply.Written, nil
		},
		close: client.Close,
	}, nil
}

func serveGRPC(r *reactor.Reactor, addr string, cfg conn.Config, plainTCP bool) (Server, error) {
	serveBulk := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		caller, offered := rdmagrpc.BulkFromContext(ctx)
		if offered {
			return new(pb.Empty), copyBack(caller)
		}
		return handler(ctx, request)
	}
	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{Conn: cfg, PlainTCP: plainTCP, UnaryInterceptors: []grpc.UnaryServerInterceptor{serveBulk}})
	echo.RegisterGRPC(server)
	err := server.Listen(r, addr)
	if err != nil {
		return Server{}, err
	}
	return Server{server.Addr().String(), server.Shutdown}, nil
}

func dialGRPC(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config) (Client, error) {
	client, err := rdmagrpc.Dial(ctx, r, addr, rdmagrpc.ClientConfig{Conn: cfg})
	if err != nil {
		return nil, err
	}
	return &callClient{
		call: func(ctx context.Context, b []byte) ([]byte, error) { return echo.GRPC(ctx, client, b) },
		bulk: func(ctx context.Context, source, buffer conn.Slice) (int, error) {
			bulk := &rdmagrpc.Bulk{Source: source, Buffer: buffer}
			_, err := pb.NewTestServiceClient(client).EmptyCall(ctx, new(pb.Empty), bulk)
			<-bulk.Free()
			return bulk.Written(), err
		},
		close: client.Close,
	}, nil
}

type stockClient struct{ *grpc.ClientConn }

func dialPlainGRPC(_ context.Context, _ *reactor.Reactor, addr string, cfg conn.Config) (Client, error) {
	security := insecure.NewCredentials()
	if cfg.TLS != nil {
		security = credentials.NewTLS(cfg.TLS)
	}
	client, err := grpc.NewClient("passthrough:///"+addr, grpc.WithTransportCredentials(security), grpc.WithNoProxy())
	return stockClient{client}, err
}

func (c stockClient) Exchange(ctx context.Context, b []byte) error {
	got, err := echo.GRPC(ctx, c, b)
	return compare("a stock call", b, got, err)
}
