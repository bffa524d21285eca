package main

import (
	"errors"
	"fmt"
	"math"
	"net"
	"strconv"
	"strings"
)

const defaultAddr = "127.0.0.1:7471"

// endpoint is a server's two addresses. They need different ports, because iWARP
// runs over TCP: the embedded provider and siw occupy the TCP port that they use.
type endpoint struct{ rdma, tcp string }

func (e endpoint) String() string { return e.rdma + "," + e.tcp }

// parseEndpoint reads RDMA[,TCP]. TCP defaults to the next port of the same host.
func parseEndpoint(text string) (endpoint, error) {
	first, second, both := strings.Cut(text, ",")
	host, port, err := split(first)
	rdma := join(host, port)
	switch {
	case err != nil:
	case both:
		host, port, err = split(second)
	case port == math.MaxUint16:
		err = errors.New("no port follows 65535; add a comma and the TCP address")
	case port != 0:
		port++
	}
	return endpoint{rdma, join(host, port)}, err
}

func split(addr string) (host string, port uint64, err error) {
	host, portText, err := net.SplitHostPort(strings.ToLower(strings.TrimSpace(addr)))
	if err == nil {
		port, err = strconv.ParseUint(portText, 10, 16)
	}
	if err != nil {
		return "", 0, fmt.Errorf("%q is not HOST:PORT, as in %s", addr, defaultAddr)
	}
	return host, port, nil
}

func join(host string, port uint64) string {
	return net.JoinHostPort(host, strconv.FormatUint(port, 10))
}
