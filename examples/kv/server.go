package main

import (
	"encoding/json"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/reactor"
)

type limits struct {
	bytes int
	lease time.Duration
}

var defaultLimits = limits{bytes: 256 << 20, lease: 30 * time.Second}

// server needs no locks, since one loop runs all its handlers. They ignore the
// errors of their answers, which mean that the caller has gone.
type server struct {
	store  *store
	leases *leases
}

func listen(r *reactor.Reactor, addr string, limits limits) (*rpc.Server, error) {
	values := &store{values: make(map[string]*value), limit: limits.bytes}
	s := server{values, &leases{reactor: r, store: values, limit: limits.lease, granted: make(map[*conn.Conn]map[leaseID]grant)}}
	return rpc.Listen(r, addr, rpc.ServerConfig{
		Methods: map[string]rpc.Handler{
			methodPut: rpc.OnLoop(s.put), methodGet: rpc.OnLoop(s.get), methodRelease: rpc.OnLoop(s.release),
			methodDelete: rpc.OnLoop(s.delete), methodStats: rpc.OnLoop(s.stats),
		},
		MaxRequestSize: 1 + maxKey + maxValue,
		Conn:           conn.Config{OnClose: func(c *conn.Conn, _ error) { s.leases.endAll(c) }},
	})
}

func (s server) put(r rpc.Request) {
	if key, data, ok := parsePut(r.Body()); !ok {
		_ = r.Fail(errMalformed)
	} else if err := s.store.put(key, data); err != nil {
		_ = r.Fail(err)
	} else {
		_ = r.Reply(nil)
	}
}

func (s server) get(r rpc.Request) {
	switch v := s.store.values[string(r.Body())]; {
	case v == nil:
		_ = r.Fail(errNotFound)
	case v.region == nil:
		_ = r.Reply(append([]byte{replyValue}, v.bytes...))
	default:
		s.lend(r, v)
	}
}

// lend answers after it has returned, once the device has registered the value.
func (s server) lend(r rpc.Request, v *value) {
	c := r.Conn()
	id, err := s.leases.grant(c, v)
	if err != nil {
		_ = r.Fail(err)
		return
	}
	answer := func(memory conn.Descriptor, err error) {
		if err == nil {
			err = r.Reply(lease{id, memory}.reply())
		}
		if err != nil {
			s.leases.end(c, id)
			_ = r.Fail(err)
		}
	}
	if err := c.DescribeFunc(v.region.All(), answer); err != nil {
		answer(conn.Descriptor{}, err)
	}
}

func (s server) release(r rpc.Request) {
	switch id := r.Body(); {
	case len(id) != len(leaseID{}):
		_ = r.Fail(errMalformed)
	case !s.leases.end(r.Conn(), leaseID(id)):
		_ = r.Fail(errLapsed)
	default:
		_ = r.Reply(nil)
	}
}

func (s server) delete(r rpc.Request) {
	if s.store.delete(string(r.Body())) {
		_ = r.Reply(nil)
	} else {
		_ = r.Fail(errNotFound)
	}
}

func (s server) stats(r rpc.Request) {
	reply, _ := json.Marshal(stats{Keys: len(s.store.values), Bytes: s.store.used, Leases: s.leases.count})
	_ = r.Reply(reply)
}
