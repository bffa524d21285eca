//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// maxRequests bounds the answers that the server holds, and maxClientRequests those of
	// one client, which repeats its requests when a link fails.
	maxRequests       = 1024
	maxClientRequests = 2 * requestsInFlight
	// goneTimeout is the longest outage that a copy survives.
	goneTimeout = time.Minute
)

var (
	errForgotten = errors.New("the server has restarted, or has given up waiting for this client")
	errTooLarge  = errors.New("the server has no memory left for lists of files; copy fewer at a time")
)

// service answers the requests of protocol.go.
type service struct {
	exports exports
	// server is set before listening is closed.
	server    *transfer.Server
	listening chan struct{}
	requests  chan struct{}
	buffers   sync.Pool

	mu      sync.Mutex
	clients map[uint64]*client
	// scanned is the memory that the clients' manifests take.
	scanned int
}

// client is what the service holds for one transfer.Peer.Client.
type client struct {
	requests chan struct{}
	// service.mu guards the rest.
	source  *source
	scanned int
	answers map[string]*transfer.Publication
}

func startService(r *reactor.Reactor, addrs []string, tlsConfig *tls.Config, served exports) (s *service, err error) {
	s = &service{exports: served, listening: make(chan struct{}), requests: make(chan struct{}, maxRequests), clients: map[uint64]*client{}}
	s.buffers.New = func() any { return new([]byte) }
	defer close(s.listening)
	s.server, err = transfer.Listen(r, addrs, transfer.ServerConfig{
		Prepare: s.prepare, OnNotice: s.release, OnGone: s.forget, GoneTimeout: goneTimeout, Conn: conn.Config{TLS: tlsConfig},
	})
	return s, err
}

// clientOf returns nil if ctx has ended, as it has before OnGone.
func (s *service) clientOf(ctx context.Context, peer transfer.Peer) *client {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ctx.Err() != nil || s.server == nil {
		return nil
	}
	if s.clients[peer.Client] == nil {
		s.clients[peer.Client] = &client{requests: make(chan struct{}, maxClientRequests), answers: map[string]*transfer.Publication{}}
	}
	return s.clients[peer.Client]
}

func acquire(ctx context.Context, tokens chan<- struct{}) bool {
	select {
	case tokens <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (s *service) prepare(ctx context.Context, peer transfer.Peer, request string) error {
	<-s.listening
	c := s.clientOf(ctx, peer)
	if c == nil || !acquire(ctx, c.requests) {
		return errForgotten
	}
	if !acquire(ctx, s.requests) {
		<-c.requests
		return errForgotten
	}
	buffer := s.buffers.Get().(*[]byte)
	free := func() {
		if cap(*buffer) <= 2*maxData {
			s.buffers.Put(buffer)
		}
		<-s.requests
		<-c.requests
	}
	answer, err := s.answer(ctx, c, (*buffer)[:0], request)
	var p *transfer.Publication
	if err == nil {
		*buffer = seal(answer)
		p, err = s.publish(ctx, c, peer, request, *buffer)
	}
	if p == nil {
		free()
		return err
	}
	go func() {
		<-p.Done()
		free()
	}()
	return nil
}

// publish returns no publication for a repeated request that already has one.
func (s *service) publish(ctx context.Context, c *client, peer transfer.Peer, request string, answer []byte) (*transfer.Publication, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ctx.Err() != nil || c.answers[request] != nil {
		return nil, ctx.Err()
	}
	p, err := s.server.Publish(request, answer, transfer.RegionConfig{Access: conn.RemoteRead, Allow: func(other transfer.Peer) conn.Access {
		if other.Client != peer.Client {
			return 0
		}
		return conn.RemoteRead
	}})
	if err == nil {
		c.answers[request] = p
	}
	return p, err
}

func (s *service) answer(ctx context.Context, c *client, b []byte, request string) ([]byte, error) {
	_, request, _ = strings.Cut(request, "/")
	verb, argument, _ := strings.Cut(request, "/")
	switch verb {
	case verbList:
		return s.list(ctx, c, b, argument)
	case verbTree:
		return s.tree(ctx, c, b, argument)
	case verbData, verbSums:
	default:
		return nil, errBadRequest
	}
	s.mu.Lock()
	from := c.source
	s.mu.Unlock()
	if from == nil {
		return nil, errForgotten
	}
	pieces, err := parsePieces(argument, from.entries)
	total := 0
	for _, p := range pieces {
		total += min(answerSize(verb, p), maxData+1)
	}
	if err != nil || total > maxData {
		return nil, errBadRequest
	}
	return from.answer(ctx, b, verb, pieces), nil
}

func (s *service) list(ctx context.Context, c *client, b []byte, name string) ([]byte, error) {
	names := []string{name}
	if name == "" {
		names = s.exports.names()
	}
	var all manifest
	for _, each := range names {
		found, err := s.scan(ctx, c, each, false)
		if err != nil && name != "" {
			return nil, err
		}
		if err != nil {
			all = append(all, entry{Path: each, Problem: err.Error()})
			continue
		}
		found.close()
		for _, e := range found.entries {
			e.Path = path.Join(each, e.Path)
			all = append(all, e)
		}
	}
	return appendGob(b, all), nil
}

// tree keeps the client's first source, so that a repeated request gets the same manifest.
func (s *service) tree(ctx context.Context, c *client, b []byte, name string) ([]byte, error) {
	found, err := s.scan(ctx, c, name, true)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	if c.source == nil && ctx.Err() == nil {
		c.source = found
	} else {
		defer found.close()
	}
	kept := c.source
	s.mu.Unlock()
	if kept == nil {
		return nil, ctx.Err()
	}
	return appendGob(b, kept.entries), nil
}

func (s *service) scan(ctx context.Context, c *client, name string, forCopy bool) (*source, error) {
	found, err := s.exports.open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, transfer.ErrNotFound
	}
	if err != nil {
		return nil, withoutPath(err)
	}
	sc := scanner{source: found, ctx: ctx, forCopy: forCopy, charge: func(bytes int) error { return s.charge(ctx, c, bytes) }}
	err = sc.scan()
	if err != nil {
		found.close()
		return nil, withoutPath(err)
	}
	return found, nil
}

// charge counts memory against the server's limit until the client has gone.
func (s *service) charge(ctx context.Context, c *client, bytes int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case s.scanned+bytes > maxManifest:
		return errTooLarge
	}
	s.scanned += bytes
	c.scanned += bytes
	return nil
}

func (s *service) release(peer transfer.Peer, request []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.clients[peer.Client]
	if c != nil && c.answers[string(request)] != nil {
		_ = c.answers[string(request)].Close()
		delete(c.answers, string(request))
	}
}

func (s *service) forget(peer transfer.Peer) {
	s.mu.Lock()
	c := s.clients[peer.Client]
	if c == nil {
		s.mu.Unlock()
		return
	}
	delete(s.clients, peer.Client)
	s.scanned -= c.scanned
	s.mu.Unlock()
	// Nothing else changes a client whose connections have all ended.
	for _, p := range c.answers {
		_ = p.Close()
	}
	if c.source != nil {
		c.source.close()
	}
}
