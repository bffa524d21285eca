package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/hostcheck"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func (c *client) checkRoute(ctx context.Context) (string, error) {
	// The subnet of an interface that is down has no route, or the default one.
	addr, _ := netip.ParseAddr(c.addr.host)
	down, ok := hostcheck.DownInterface(addr)
	if ok {
		_, err := c.askOverTCP(ctx, c.addr.tcp())
		if err != nil {
			return "", &verdict{statusFail, down.Fact, down.Advice}
		}
	}
	ctx, cancel := c.within(ctx, 0)
	defer cancel()
	route, err := conn.FindRoute(ctx, c.r, c.addr.String(), conn.Config{HandshakeTimeout: c.timeout, Source: c.source})
	if err != nil {
		return "", &verdict{statusFail, err.Error(), c.routeAdvice(err)}
	}
	if c.source != "" {
		c.tcpDialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(route.Source, 0))
	}
	c.local = c.endpoint(c.devices, route.Source, route.Device, route.Port)
	if c.inProcess(route.Device) && !c.embedded() {
		return fmt.Sprintf("from %v to %v on an ordinary interface, so RDMA needs pairing", route.Source, route.Destination), nil
	}
	return fmt.Sprintf("from %v on %v to %v", route.Source, c.local, route.Destination), nil
}

func (c *client) routeAdvice(err error) string {
	switch {
	case errors.As(err, new(*net.DNSError)), errors.Is(err, conn.ErrAddress):
		return "check the name, or give -addr the IP address of the server's RDMA interface"
	case c.source != "":
		return "give -source an address or interface of this host from which RDMA reaches the server, or leave it out"
	case c.embedded():
		return "check the address, that `ip route get` finds a way to it, and that `ip link` shows that interface up"
	}
	return "give -addr the server's address on the RDMA network, which `ip route get` must reach through an RDMA interface here; " +
		"check that the server's port is up, and follow any advice above about this host's ports"
}

func (c *client) checkReconnect(ctx context.Context) (_ string, err error) {
	c.control, err = c.dial(ctx, serviceControl, nil)
	if err != nil {
		return "", &verdict{statusFail, err.Error(), "the server has gone or is cut off; see what it printed, and whether the link is still up"}
	}
	return "", nil
}

func (c *client) checkConnect(ctx context.Context) (_ string, err error) {
	var a reply
	c.control, err = c.dial(ctx, serviceControl, nil)
	if err == nil {
		a, err = c.control.call(ctx, request{Op: opEndpoint})
	}
	if err != nil {
		return "", &verdict{statusFail, err.Error(), c.connectAdvice(ctx, err)}
	}
	info := c.control.Info()
	c.remote = a.Endpoint
	if info.Device != c.local.Device || info.Port != c.local.Port {
		// With two providers, the route that was found first may not be the one that won.
		c.local = c.endpoint(c.devices, info.Local.Addr(), info.Device, info.Port)
	}
	if c.remote.Transport != c.local.Transport {
		return "", fmt.Errorf("%w: it claims to be on %v", errNotRdmacheck, c.remote)
	}
	if info.Fallback != nil && !errors.Is(info.Fallback, verbs.ErrNoDevice) {
		return "", &verdict{statusWarn, fmt.Sprintf("to %v on the server, after falling back from %v", c.remote, info.Fallback),
			"the rows below say nothing of RDMA; to see why rdma_cm fails, run both ends with -provider ibv"}
	}
	if info.Pairing != nil {
		return fmt.Sprintf("from %v to %v on the server, by pairing", c.local, c.remote), nil
	}
	return fmt.Sprintf("to %v on the server", c.remote), nil
}

// connectAdvice asks the server over TCP why RDMA does not reach it.
func (c *client) connectAdvice(ctx context.Context, err error) string {
	const otherProgram = "another program has that port; give -addr the port that `rdmacheck server` prints"
	rejection, rejected := errors.AsType[*conn.RejectedError](err)
	switch {
	case errors.Is(err, verbs.ErrLockedMemory):
		return c.RaiseLimit()
	case errors.Is(err, errNotRdmacheck):
		return otherProgram
	}
	a, tcpErr := c.askOverTCP(ctx, c.addr.tcp())
	if tcpErr == nil {
		c.remote = a.Endpoint
		if c.form != formBoth {
			c.report.add(sectionServer, a.Host...)
		}
		switch {
		case rejected && rejection.Final:
			return "the server's reason is quoted above; a server on a loopback address takes only clients on its own host"
		case rejected:
			return "the server is short of room: wait for its other clients to finish, and follow any advice in its rows above"
		}
		return c.blockedAdvice()
	}
	a, tcpErr = c.askOverTCP(ctx, c.addr)
	if tcpErr == nil {
		return fmt.Sprintf("port %d is the server's TCP port; give -addr port %d", c.addr.port, a.Port)
	}
	switch {
	case rejected, errors.Is(err, conn.ErrProtocol), errors.Is(err, syscall.EPROTO):
		return otherProgram
	case errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Sprintf("nothing listens on port %d; check the port, and that `rdmacheck server -addr %v` is running there", c.addr.port, c.addr)
	}
	return fmt.Sprintf("no rdmacheck server answers on port %d, or over TCP on port %d; check the address and the port, that `rdmacheck server` "+
		"is running there and not another program, and that no firewall is in the way", c.addr.port, c.addr.tcp().port)
}

// blockedAdvice is for a server that answers over TCP and not over RDMA.
func (c *client) blockedAdvice() string {
	switch {
	case c.remote.Transport == "":
		return "the server is running, but none of its RDMA ports has that address; give -addr the address of its RDMA interface"
	case c.remote.Transport != c.local.Transport:
		return fmt.Sprintf("this end uses %v and the server %v, which cannot talk to each other; give both ends the same -provider, "+
			"and addresses on the same kind of adapter", c.local, c.remote)
	case c.local.Transport == verbs.RoCE:
		return "TCP reaches the server and RoCE does not; open UDP port 4791 in both directions, check that both hosts use RoCE v2 " +
			"(`cma_roce_mode`) and the same VLAN, and follow any advice in the server's rows"
	case c.local.Transport == verbs.InfiniBand:
		return "TCP reaches the server and InfiniBand does not; check that both ports are in one partition, and that the subnet manager is running"
	}
	return fmt.Sprintf("the server answers on port %d; open TCP port %d too, which iWARP uses", c.addr.tcp().port, c.addr.port)
}

func (c *client) checkMTU(ctx context.Context) (string, error) {
	if c.control != nil && c.control.Info().Pairing != nil {
		return judgePairedMTU(c.control.Info().MTU, c.local, c.remote)
	}
	detail, err := compareMTUs(c.local, c.remote)
	v, ok := errors.AsType[*verdict](err)
	if ok && v.status == statusFail && c.control != nil {
		// The server's rows would not fit the packets that get through.
		a, _ := c.askOverTCP(ctx, c.addr.tcp())
		c.report.add(sectionServer, a.Host...)
	}
	return detail, err
}

// judgePairedMTU is for a path whose MTU has been tried, and whose socket's interface does not matter.
func judgePairedMTU(path int, local, remote endpoint) (string, error) {
	detail := fmt.Sprintf("RDMA %d here, %d on the server and %d on the path", local.MTU, remote.MTU, path)
	if path < max(local.MTU, remote.MTU) {
		return "", &verdict{statusWarn, detail, "connections will use the smallest; give both ports, and the switches between them, the same MTU"}
	}
	return detail, nil
}

// compareMTUs judges the two ends' MTUs. On InfiniBand the subnet manager picks one
// that fits the path, and on iWARP TCP does. On RoCE the dialler imposes its own.
func compareMTUs(local, remote endpoint) (string, error) {
	detail := fmt.Sprintf("RDMA %d here and %d on the server; interfaces %d and %d", local.MTU, remote.MTU, local.InterfaceMTU, remote.InterfaceMTU)
	const advice = "give both interfaces, and the switches between them, the same MTU with `ip link set INTERFACE mtu BYTES`"
	switch {
	case local.Transport == verbs.RoCE && local.MTU > remote.MTU:
		return "", &verdict{statusFail, detail, "the server drops this host's larger packets; " + advice}
	case local.Transport == verbs.RoCE && local.MTU < remote.MTU:
		return "", &verdict{statusWarn, detail, "connections that the server's host dials to this one will lose their larger packets; " + advice}
	case local.MTU != remote.MTU, local.InterfaceMTU != remote.InterfaceMTU:
		return "", &verdict{statusWarn, detail, "connections will use the smaller; " + advice}
	}
	return detail, nil
}

func (c *client) checkServer(ctx context.Context) (string, error) {
	a, err := c.control.call(ctx, request{Op: opHost})
	if err == nil {
		c.report.add(sectionServer, a.Host...)
	}
	return "", err
}
