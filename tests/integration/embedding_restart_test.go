//go:build linux

package integration

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/interop"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// serveVariable makes the test binary a gRPC server at the address that it holds.
const serveVariable = "RDMAREACTOR_TEST_SERVE"

func serveUntilKilled(addr string) {
	r, err := reactor.New(testbed.PairedIfAsked(reactor.Config{Provider: testenv.Provider()}))
	if err != nil {
		log.Fatal(err)
	}
	ln, err := stream.Listen(r, addr, stream.Config{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(ln.Addr())
	server := grpc.NewServer()
	pb.RegisterTestServiceServer(server, interop.NewTestServer())
	go func() { log.Fatal(server.Serve(ln)) }()
	// The input ends if the test's process dies first.
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(1)
}

func startServer(t *testing.T, addr string) (bound string, kill func()) {
	t.Helper()
	self, err := os.Executable()
	testbed.Must(t, err)
	cmd := exec.CommandContext(t.Context(), self)
	cmd.Env, cmd.Stderr = append(os.Environ(), serveVariable+"="+addr), os.Stderr
	_, err = cmd.StdinPipe()
	testbed.Must(t, err)
	output, err := cmd.StdoutPipe()
	testbed.Must(t, err)
	testbed.Must(t, cmd.Start())
	kill = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	t.Cleanup(kill)
	_, err = fmt.Fscanln(output, &bound)
	testbed.Must(t, err)
	return bound, kill
}

// showingErrors logs the failed dials, which gRPC keeps to itself, as the test ends.
func showingErrors(t *testing.T, dial dialFunc) dialFunc {
	failures := make(chan error, 16)
	t.Cleanup(func() {
		for range len(failures) {
			t.Log(<-failures)
		}
	})
	return func(ctx context.Context, addr string) (net.Conn, error) {
		c, err := dial(ctx, addr)
		if err != nil {
			select {
			case failures <- err:
			default:
			}
		}
		return c, err
	}
}

func TestGRPCSurvivesAKilledServer(t *testing.T) {
	testenv.CheckLeaks(t)
	steady, _ := startServer(t, testenv.HostPort(0))
	victim, kill := startServer(t, testenv.HostPort(0))
	servers := manual.NewBuilderWithScheme("test")
	servers.InitialState(resolver.State{Addresses: []resolver.Address{{Addr: steady}, {Addr: victim}}})
	dial := dialer(testbed.Reactor(t, reactor.Config{}))
	cc, err := grpc.NewClient("test:///", grpc.WithResolvers(servers),
		grpc.WithContextDialer(showingErrors(t, dial)),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 2, MaxDelay: 500 * time.Millisecond},
			MinConnectTimeout: testenv.Patience / 4,
		}))
	testbed.Must(t, err)
	defer cc.Close()
	client := pb.NewTestServiceClient(cc)
	call := func() (server string, err error) {
		var p peer.Peer
		_, err = client.EmptyCall(testbed.Context(t), &pb.Empty{}, grpc.Peer(&p))
		return fmt.Sprint(p.Addr), err
	}
	useBoth := func() {
		t.Helper()
		seen := map[string]bool{}
		testbed.Until(t, "both servers answer", func() bool {
			server, err := call()
			testbed.Must(t, err)
			seen[server] = true
			return seen[steady] && seen[victim]
		})
	}

	useBoth()
	kill()
	inARow := 0
	testbed.Until(t, "every call goes to the other server", func() bool {
		server, err := call()
		inARow++
		if status.Code(err) == codes.Unavailable {
			inARow = 0
		} else if err != nil || server != steady {
			t.Fatalf("got %v from %s", err, server)
		}
		return inARow == 10
	})
	startServer(t, victim)
	useBoth()
}
