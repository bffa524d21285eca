package main

import (
	"bytes"
	"container/list"
	"context"
	"encoding/binary"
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

// maxPulls is how many large values are taken in at a time. The others stay with their
// clients, so however many put at once, they need no more of the server's memory.
const maxPulls = 4

// server needs no locks, since one loop runs all its handlers. They ignore the
// errors of their answers, which mean that the caller has gone.
type server struct {
	reactor       *reactor.Reactor
	store         store
	leaseLimit    time.Duration
	leases, pulls int
	// waiting holds each largePut that waits for its turn.
	waiting list.List
}

type largePut struct {
	request rpc.Request
	key     string
}

func listen(r *reactor.Reactor, addr string, limits limits) (*rpc.Server, error) {
	s := &server{reactor: r, store: store{values: make(map[string]*value), limit: limits.bytes}, leaseLimit: limits.lease}
	return rpc.Listen(r, addr, rpc.ServerConfig{
		Methods: map[string]rpc.Handler{
			methodPut: rpc.OnLoop(s.put), methodGet: rpc.OnLoop(s.get), methodDelete: rpc.OnLoop(s.delete), methodStats: rpc.OnLoop(s.stats),
		},
		MaxRequestSize: 1 + maxKey + largeValue,
	})
}

// answer replies with nothing, or fails.
func answer(r rpc.Request, err error) {
	if err != nil {
		_ = r.Fail(err)
	} else {
		_ = r.Reply(nil)
	}
}

func (s *server) put(r rpc.Request) {
	key, data, ok := parsePut(r.Body())
	size := r.SourceSize()
	switch {
	case !ok, size > maxValue, size > 0 && len(data) > 0:
		answer(r, errMalformed)
	case size == 0:
		answer(r, s.store.put(key, bytes.Clone(data), nil))
	default:
		place := s.waiting.PushBack(largePut{r, key})
		// A put that is cancelled leaves the queue. One that has left it is not there to remove.
		context.AfterFunc(r.Context(), func() { _ = s.reactor.Post(func() { s.waiting.Remove(place) }) })
		s.pullWaiting()
	}
}

func (s *server) pullWaiting() {
	for s.pulls < maxPulls && s.waiting.Len() > 0 {
		next := s.waiting.Remove(s.waiting.Front()).(largePut)
		err := s.pull(next.request, next.key)
		if err != nil {
			answer(next.request, err)
		}
	}
}

// pull answers later, unless it returns an error.
func (s *server) pull(r rpc.Request, key string) error {
	if !s.store.fits(key, r.SourceSize()) {
		return errFull
	}
	endLease, err := s.lease(r)
	if err != nil {
		return err
	}
	region, err := conn.Register(make([]byte, r.SourceSize()), conn.LocalWrite)
	if err != nil {
		endLease()
		return err
	}
	s.pulls++
	finish := func(err error) {
		s.pulls--
		endLease()
		if err == nil {
			err = s.store.put(key, region.Bytes(), region)
		}
		if err != nil {
			_ = region.Close()
		}
		answer(r, err)
	}
	err = r.PullFunc(0, region.All(), func(err error) {
		finish(err)
		s.pullWaiting()
	})
	if err != nil {
		finish(err)
	}
	return nil
}

func (s *server) get(r rpc.Request) {
	v := s.store.values[string(r.Body())]
	switch {
	case v == nil:
		answer(r, errNotFound)
	case v.region == nil:
		_ = r.Reply(append([]byte{replyValue}, v.bytes...))
	case r.BufferSize() < len(v.bytes):
		_ = r.Reply(binary.BigEndian.AppendUint32([]byte{replySize}, uint32(len(v.bytes))))
	default:
		s.write(r, v)
	}
}

func (s *server) write(r rpc.Request, v *value) {
	endLease, err := s.lease(r)
	if err != nil {
		answer(r, err)
		return
	}
	v.refs++
	done := func(error) {
		endLease()
		s.store.drop(v)
	}
	err = r.Respond(rpc.Response{Body: []byte{replyWritten}, Write: []conn.Slice{v.region.All()}, Done: done})
	if err != nil {
		done(err)
	}
}

// lease drops a client that keeps the server's memory for too long.
func (s *server) lease(r rpc.Request) (end func(), err error) {
	stop, err := s.reactor.AfterFunc(s.leaseLimit, r.Conn().Abort)
	if err != nil {
		return nil, err
	}
	s.leases++
	return func() {
		stop()
		s.leases--
	}, nil
}

func (s *server) delete(r rpc.Request) {
	if s.store.delete(string(r.Body())) {
		answer(r, nil)
	} else {
		answer(r, errNotFound)
	}
}

func (s *server) stats(r rpc.Request) {
	reply, _ := json.Marshal(stats{Keys: len(s.store.values), Bytes: s.store.used, Leases: s.leases})
	_ = r.Reply(reply)
}
