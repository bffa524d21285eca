package main

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// maxBudget leaves TCP half of the 20 s that gRPC gives a dial.
const maxBudget = 10 * time.Second

// plan is what a client does.
type plan struct {
	servers []endpoint
	calls   int
	budget  time.Duration
	native  bool
}

// parse adds the flags of a plan to the others, and parses them all.
func (p *plan) parse(flags *flag.FlagSet, args []string) error {
	flags.IntVar(&p.calls, "calls", 100, "make `N` unary calls")
	flags.DurationVar(&p.budget, "budget", 500*time.Millisecond, "fall back to TCP when RDMA has not connected in this `DURATION`")
	flags.BoolVar(&p.native, "native", false, nativeUsage)
	err := cmdline.Parse(flags, args)
	if err != nil {
		return err
	}
	if p.calls < 1 || p.budget <= 0 || p.budget > maxBudget {
		return cmdline.Usagef("-calls must be 1 or more, and -budget above 0 and at most %v", maxBudget)
	}
	return nil
}

func runClient(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("grpc client", usage)
	var p plan
	addServer := func(text string) error {
		server, err := parseEndpoint(text)
		if !slices.ContainsFunc(p.servers, func(e endpoint) bool { return e.rdma == server.rdma }) {
			p.servers = append(p.servers, server)
		}
		return err
	}
	flags.Func("addr", "call the server at `HOST:PORT[,HOST:PORT]`, for RDMA and for TCP; TCP defaults to the next port. Repeat it for more servers (default "+defaultAddr+")", addServer)
	err := p.parse(flags, args)
	if err != nil {
		return err
	}
	if len(p.servers) == 0 {
		_ = addServer(defaultAddr)
	}
	err = tryReactor(options.Reactor)
	if err != nil {
		cmdline.Warnf("falling back to TCP for every server: %v", err)
		return p.run(ctx, nil)
	}
	return options.Run(ctx, func(r *reactor.Reactor) error { return p.run(ctx, r) })
}

// tryReactor tells why this machine cannot use RDMA.
func tryReactor(cfg reactor.Config) error {
	r, err := reactor.New(cfg)
	if err != nil {
		return err
	}
	return r.Close()
}

func (p plan) connect(r *reactor.Reactor) (*grpc.ClientConn, error) {
	d := &dialer{reactor: r, budget: p.budget, tcp: map[string]string{}}
	var state resolver.State
	for _, server := range p.servers {
		d.tcp[server.rdma] = server.tcp
		state.Addresses = append(state.Addresses, resolver.Address{Addr: server.rdma})
	}
	servers := manual.NewBuilderWithScheme("example")
	servers.InitialState(state)
	return grpc.NewClient("example:///servers",
		grpc.WithContextDialer(d.dial),
		grpc.WithResolvers(servers),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
}

// run connects and makes the calls. Without a reactor it uses TCP.
func (p plan) run(ctx context.Context, r *reactor.Reactor) error {
	if p.native && r != nil {
		return p.runNative(ctx, r)
	}
	channel, err := p.connect(r)
	if err != nil {
		return err
	}
	defer channel.Close()
	return p.call(ctx, pb.NewTestServiceClient(channel), "")
}

// call makes the calls, and prints who answered them with a label.
func (p plan) call(ctx context.Context, client pb.TestServiceClient, label string) error {
	err := p.warmUp(ctx, client)
	if err != nil {
		return err
	}
	unaries, err := tally(ctx, client, p.calls, unary)
	if err != nil {
		return err
	}
	streams, err := tally(ctx, client, len(p.servers), streaming)
	if err != nil {
		return err
	}
	for _, server := range slices.Sorted(maps.Keys(unaries)) {
		fmt.Printf("%s: %d unary calls\n", server+label, unaries[server])
	}
	for _, server := range slices.Sorted(maps.Keys(streams)) {
		fmt.Printf("%s: %d streaming call of %d x %d KiB each way\n", server+label, streams[server], streamMessages, streamSize>>10)
	}
	return nil
}

// warmUp waits until each server has answered, because a balancer leaves out
// those that are still connecting, and a short run would be over by then.
func (p plan) warmUp(ctx context.Context, client pb.TestServiceClient) error {
	answered := map[string]int{}
	for end := time.Now().Add(2*p.budget + time.Second); ; time.Sleep(5 * time.Millisecond) {
		one, err := tally(ctx, client, 1, unary)
		maps.Copy(answered, one)
		if err != nil || len(answered) == len(p.servers) {
			return err
		}
		if time.Now().After(end) {
			cmdline.Warnf("going on with %d of %d servers", len(answered), len(p.servers))
			return nil
		}
	}
}
