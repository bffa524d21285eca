package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// client runs the checks, one after another.
type client struct {
	*host
	report *report
	// local and remote are the two ends' ports.
	local, remote endpoint
	// control is nil after a check has failed, until the next one has connected.
	control *clientConn
	// memory is nil until a check needs it, and goes with control.
	memory *memory
	// tcpWorks tells that the server answers on the next port.
	tcpWorks bool
	// tcpDialer starts from the same address as RDMA does.
	tcpDialer net.Dialer
	// portPair is as in conn.Config.
	portPair int
}

// check is one row of the report. Its function says what it did, or returns an
// error, which may be a *verdict.
type check struct {
	name string
	run  func(*client, context.Context) (string, error)
}

// The checks that need a connection. Those that register memory or make queues come
// before large messages, which for a while keep whatever locked memory is left.
var checks = []check{
	{"Write", (*client).checkWrite},
	{"Read", (*client).checkRead},
	{"windows", (*client).checkWindows},
	{"atomics", (*client).checkAtomics},
	{"connections", (*client).checkConnections},
	{"close", (*client).checkClose},
	{"abort", (*client).checkAbort},
	{"messages", (*client).checkMessages},
	{"TCP", (*client).checkTCP},
	{"round trip", (*client).measureRoundTrip},
	{"rate", (*client).measureRate},
	{"bandwidth", (*client).measureBandwidth},
}

// verdict is the result of a check that knows its own status and advice.
type verdict struct {
	status         status
	detail, advice string
}

func (v *verdict) Error() string { return v.detail }

// runChecks fills the report, as a client or as both ends.
func runChecks(ctx context.Context, s settings, rep *report) {
	rep.begin("this host")
	h, ok := openHost(ctx, s)
	rep.add(sectionLocal, h.rows...)
	if !ok {
		return
	}
	release := func(shutdown func() error) {
		err := shutdown()
		if err != nil {
			rep.add(sectionLocal, row{Name: "shutdown", Status: statusFail, Detail: err.Error(), Advice: adviceReport})
		}
	}
	if s.form == formBoth {
		srv, ok := startServer(ctx, h, rep, io.Discard)
		if !ok {
			return
		}
		defer release(srv.close)
		s.addr = srv.listening()
		h, ok = openHost(ctx, s)
		if !ok {
			rep.add(sectionLocal, h.rows[len(h.rows)-1])
			return
		}
	}
	defer release(h.close)
	(&client{host: h, report: rep}).run(ctx)
}

func (c *client) run(ctx context.Context) {
	defer c.disconnect()
	ok := c.record(ctx, "route", "the route", c.checkRoute)
	if ok {
		ok = c.record(ctx, "connect", "the connection to "+c.addr.String(), c.checkConnect)
	}
	// Even without a connection the server may have told its MTU, over TCP.
	if c.remote.Transport != "" && c.remote.Transport == c.local.Transport {
		ok = c.record(ctx, "MTU", "the MTUs", c.checkMTU) && ok
	}
	if ok && c.form != formBoth {
		ok = c.record(ctx, "server", "the server's host", c.checkServer)
	}
	if ok {
		ok = c.record(ctx, "pairing", "pairing", c.checkPairing)
	}
	if !ok {
		c.runEach(ctx, false)
		return
	}
	reportCounters := c.watchCounters(ctx)
	c.runEach(ctx, true)
	reportCounters()
	if c.control != nil {
		// The check of closing has its own row.
		_ = c.control.close(ctx)
	}
}

// runEach runs the checks that need a connection, or says that they were skipped.
func (c *client) runEach(ctx context.Context, ok bool) {
	for i, k := range checks {
		if ok && c.control == nil {
			// The last check failed. If the server has gone, so would all the rest.
			ok = ctx.Err() == nil && c.record(ctx, "reconnect", "that the server is still there", c.checkReconnect)
		}
		if !ok {
			c.report.add(sectionPath, row{Name: "the rest", Status: statusSkip, Detail: fmt.Sprintf("%d checks were not run", len(checks)-i)})
			return
		}
		what := fmt.Sprintf("%s (%d of %d)", k.name, i+1, len(checks))
		if !c.record(ctx, k.name, what, func(ctx context.Context) (string, error) { return k.run(c, ctx) }) {
			c.disconnect()
		}
	}
}

// record runs a check and adds its row, unless it passed with nothing to say. It
// reports whether the check did not fail.
func (c *client) record(ctx context.Context, name, what string, run func(context.Context) (string, error)) bool {
	c.report.begin(what)
	detail, err := run(ctx)
	x := row{Name: name, Status: statusOK, Detail: detail}
	v, ok := errors.AsType[*verdict](err)
	switch {
	case err != nil && ctx.Err() != nil:
		x.Status, x.Detail = statusFail, "interrupted"
	case ok:
		x.Status, x.Detail, x.Advice = v.status, v.detail, v.advice
	case err != nil:
		x.Status, x.Detail, x.Advice = statusFail, err.Error(), c.advise(err)
	}
	if x.Detail != "" {
		c.report.add(sectionPath, x)
	}
	return x.Status != statusFail
}

func (c *client) disconnect() {
	if c.control != nil {
		c.control.drop()
	}
	if c.memory != nil {
		c.memory.close()
	}
	c.control, c.memory = nil, nil
}

const adviceReport = "look for the driver's errors with `dmesg` on both hosts, and attach this report to a bug report"

// advise says what to change after a failure on an established connection.
func (c *client) advise(err error) string {
	said, ok := errors.AsType[*serverError](err)
	if ok && said.advice != "" {
		return "on the server, " + said.advice
	}
	_, failedInDevice := errors.AsType[*verbs.CompletionError](err)
	_, rejected := errors.AsType[*conn.RejectedError](err)
	switch {
	case errors.Is(err, verbs.ErrLockedMemory):
		return c.RaiseLimit()
	case rejected, errors.Is(err, pool.ErrExhausted):
		return "one end is short of room: wait for other clients to finish, and check both hosts' limits on locked memory and open files"
	case errors.Is(err, errCorrupt), errors.Is(err, verbs.ErrAccess):
		return adviceReport
	case errors.Is(err, conn.ErrPeerDisconnected), errors.Is(err, errServerClosed):
		return "see whether the server is still running, and what it printed"
	case failedInDevice, errors.Is(err, errNoAnswer), errors.Is(err, conn.ErrPeerSilent), errors.Is(err, conn.ErrStalled):
		advice := "see whether the server is still running and the link is up; on a slow machine or link, raise -timeout"
		if c.local.Transport == verbs.RoCE {
			advice += "; if only large transfers fail, check that every switch on the path carries both hosts' MTU, and has flow control (PFC) or ECN on"
		}
		return advice
	}
	return adviceReport
}
