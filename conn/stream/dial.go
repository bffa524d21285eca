package stream

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/reactor"
)

var errNoReactor = errors.New("the reactor is nil; make one with reactor.New")

// Dialer has the methods of a [net.Dialer], for clients that take one or its
// DialContext. When a dial fails, the net.Conn that they return is nil.
type Dialer struct {
	// Reactor runs the streams. It must be set.
	Reactor *reactor.Reactor
	Config  Config
	// FallBack has a dial return a *net.TCPConn to the same address when the server turns
	// out not to be a stream listener. It is refused beside Conn.TLS or Conn.Resume.
	FallBack bool
	// FallBackAfter is how long a server may be silent before that. Zero means 1 s.
	FallBackAfter time.Duration
}

// Dial is DialContext without a context, so Config.Conn.HandshakeTimeout alone
// limits it.
func (d Dialer) Dial(network, addr string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, addr)
}

// DialContext is [Dial] for the network "rdma" or "tcp", which mean the same here.
// With "tcp4" or "tcp6" it uses only the addresses of that IP version.
func (d Dialer) DialContext(ctx context.Context, network, addr string) (net.Conn, error) {
	var (
		c   net.Conn
		err error
	)
	if network == "rdma" {
		network = "tcp"
	}
	switch {
	case network != "tcp" && network != "tcp4" && network != "tcp6":
		err = net.UnknownNetworkError(network)
	case d.FallBack:
		c, err = d.dialOrFallBack(ctx, network, addr)
	default:
		c, err = d.dialStream(ctx, network, addr)
	}
	if err != nil {
		return nil, dialFailure(err)
	}
	return c, nil
}

func (d Dialer) dialStream(ctx context.Context, network, addr string) (*Conn, error) {
	if network == "tcp" {
		return dial(ctx, d.Reactor, addr, d.Config)
	}
	return d.dialVersion(ctx, "ip"+network[3:], addr)
}

// dialVersion races the host's addresses of one family, "ip4" or "ip6".
func (d Dialer) dialVersion(ctx context.Context, family, addr string) (*Conn, error) {
	var (
		found   []string
		failure error
	)
	for part := range strings.SplitSeq(addr, ",") {
		target, err := address.ParseRemote(part)
		if err != nil {
			return nil, err
		}
		local, _ := address.Parse(part)
		if local.Host == "" && family == "ip6" {
			target.Host = "::1"
		}
		ips, err := address.Lookup(ctx, d.Config.Conn.Resolver, family, target.Host)
		failure = cmp.Or(failure, err)
		for _, ip := range ips {
			found = append(found, netip.AddrPortFrom(ip, target.Port).String())
		}
	}
	if len(found) == 0 {
		return nil, failure
	}
	return dial(ctx, d.Reactor, strings.Join(found, ","), d.Config)
}

// Dial connects to addr, which is HOST:PORT. Like net.Dial it tries each address
// of the host once. Once connected, ctx no longer matters. The error wraps a
// *conn.DialError, unless addr or cfg is at fault or the peer is not a stream.
//
// Where a net.Conn is wanted, use a [Dialer]: a nil *Conn makes a net.Conn that is
// not nil.
func Dial(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Conn, error) {
	c, err := dial(ctx, r, addr, cfg)
	if err != nil {
		return nil, dialFailure(err)
	}
	return c, nil
}

func dialFailure(err error) error { return &net.OpError{Op: "dial", Net: network, Err: dialError{err}} }

func dial(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Conn, error) {
	if r == nil {
		return nil, errNoReactor
	}
	cfg, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	cfg.Conn.NoRetry = true
	cfg.Conn.OnOpen = func(c *conn.Conn) { attach(c, &cfg, nil).join() }
	c, err := conn.Dial(ctx, r, addr, cfg.Conn)
	if err != nil {
		return nil, err
	}
	_, err = parseGreeting(c.Info().PeerData)
	if err != nil {
		c.Abort()
		return nil, err
	}
	return streamOf(c), nil
}
