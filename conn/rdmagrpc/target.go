package rdmagrpc

import (
	"context"
	"net"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/address"
)

// target is what a client was told to call.
type target struct {
	// addrs is a list of HOST:PORT in its clean form, and authority the name of the service.
	addrs, authority string
	// nameServer is the address in dns://NAMESERVER/HOST:PORT, or empty.
	nameServer string
}

// parseTarget takes a list of addresses, alone or after one of gRPC's schemes for them.
func parseTarget(text string) (target, error) {
	var t target
	endpoint := strings.TrimSpace(text)
	scheme, rest, hasScheme := strings.Cut(endpoint, "://")
	if hasScheme {
		t.nameServer, endpoint, _ = strings.Cut(rest, "/")
	} else {
		// gRPC also takes dns:HOST:PORT, which dns:PORT is not.
		scheme, rest, _ = strings.Cut(endpoint, ":")
		hasScheme = strings.Contains(rest, ":") && (scheme == "dns" || scheme == "passthrough")
		if hasScheme {
			endpoint = rest
		}
	}
	scheme, list := strings.ToLower(scheme), endpoint
	switch {
	case !hasScheme:
	case endpoint == "" && (scheme == "dns" || scheme == "passthrough"):
		return t, invalid("the target names no server; write %s:///HOST:PORT, with three slashes", scheme)
	case scheme == "dns":
		list, t.nameServer = withPort(endpoint, "443"), withPort(t.nameServer, "53")
	case scheme == "passthrough":
		t.nameServer = ""
	default:
		return t, invalid("the scheme %q is not supported; use dns:///, passthrough:/// or none", scheme)
	}
	all, clean, err := address.ParseRemotes(list)
	if err != nil {
		return t, err
	}
	t.addrs, t.authority = clean, all[0].String()
	if list != endpoint {
		t.authority = endpoint
	}
	return t, nil
}

// withPort adds a port to a host that has none.
func withPort(host, port string) string {
	_, _, err := net.SplitHostPort(host)
	if err == nil || host == "" || strings.Contains(host, ",") {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), port)
}

func (t target) resolver() *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, t.nameServer)
	}}
}
