//go:build linux

package traffic

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// Every client reads this region, while their notices keep replacing it. Each of
	// its words holds the edition's number and its own.
	editions     = "editions"
	editionWords = 16 << 10
	wordSize     = 8
	// One notice in so many brings a new edition.
	noticesPerEdition = 3
)

// transferServer also gives each client a region of its own, until that client has gone.
type transferServer struct {
	mu      sync.Mutex
	server  *transfer.Server
	owned   map[uint64]*transfer.Publication
	notices uint64
}

func serveTransfers(r *reactor.Reactor, addr string, cfg conn.Config, _ bool) (_ Server, err error) {
	s := &transferServer{owned: map[uint64]*transfer.Publication{}}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.server, err = transfer.Listen(r, []string{addr}, transfer.ServerConfig{Conn: cfg, Prepare: s.prepare, OnGone: s.gone, OnNotice: s.noticed})
	if err != nil {
		return Server{}, err
	}
	return Server{s.server.Addrs()[0].String(), s.server.Shutdown}, s.publishEdition()
}

func (s *transferServer) prepare(_ context.Context, from transfer.Peer, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if name == editions || s.owned[from.Client] != nil {
		return nil
	}
	p, err := s.server.Publish(name, make([]byte, MaxSize), transfer.RegionConfig{Access: conn.RemoteRead | conn.RemoteWrite})
	if err == nil {
		s.owned[from.Client] = p
	}
	return err
}

func (s *transferServer) gone(peer transfer.Peer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.owned[peer.Client]
	delete(s.owned, peer.Client)
	if p != nil {
		_ = p.Close()
	}
}

func (s *transferServer) noticed(transfer.Peer, []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.notices++
	if s.notices%noticesPerEdition == 0 {
		// It fails only once the server has closed.
		_ = s.publishEdition()
	}
}

// publishEdition erases the memory as soon as it may, so that a late Read shows.
func (s *transferServer) publishEdition() error {
	memory := make([]byte, 0, editionWords*wordSize)
	for i := range uint64(editionWords) {
		memory = binary.BigEndian.AppendUint64(memory, (s.notices+1)<<32|i)
	}
	p, err := s.server.Replace(editions, memory, transfer.RegionConfig{Access: conn.RemoteRead})
	if err != nil {
		return err
	}
	go func() {
		<-p.Done()
		clear(memory)
	}()
	return nil
}

type transferClient struct {
	client        *transfer.Client
	secure        bool
	own, editions *transfer.Remote
	// memory has what is written, what is read back, and a part of an edition.
	memory *conn.Region
	// The last batch got these.
	version, edition uint64
}

func dialTransfers(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config) (Client, error) {
	client, err := transfer.Dial(ctx, r, []string{addr}, transfer.ClientConfig{Conn: cfg})
	if err != nil {
		return nil, err
	}
	remotes, err := client.OpenAll(ctx, []string{rand.Text(), editions})
	if err != nil {
		return nil, errors.Join(err, client.Close())
	}
	c := &transferClient{client: client, secure: cfg.TLS != nil, own: remotes[0], editions: remotes[1]}
	c.memory, err = conn.Register(make([]byte, 2*MaxSize+editionWords*wordSize), conn.LocalWrite)
	return c, err
}

func (c *transferClient) Exchange(ctx context.Context, b []byte) error {
	err := together(func() error { return c.writeAndRead(ctx, b) }, func() error { return c.readEdition(ctx, len(b)) })
	for _, link := range c.client.Links() {
		if c.secure && link.BytesCopied != link.BytesRead+link.BytesWritten {
			return fmt.Errorf("%w: some went past TLS: %+v", ErrCorrupt, link)
		}
	}
	return err
}

func (c *transferClient) writeAndRead(ctx context.Context, b []byte) error {
	copy(c.memory.Bytes(), b)
	err := c.own.Write(ctx, transfer.Batch{Local: c.memory, Ranges: []transfer.Range{{Length: len(b)}}, Notice: b[:1]}).Wait()
	if err != nil {
		return fmt.Errorf("a Write: %w", err)
	}
	err = c.own.Read(ctx, transfer.Batch{Local: c.memory, Ranges: []transfer.Range{{Local: MaxSize, Length: len(b)}}}).Wait()
	return compare("a Read", b, c.memory.Bytes()[MaxSize:][:len(b)], err)
}

// readEdition reads the two ends of the region, which must be of one edition, and of no
// older one than before.
func (c *transferClient) readEdition(ctx context.Context, size int) error {
	length := min(size/wordSize+1, editionWords/2) * wordSize
	tail := editionWords*wordSize - length
	ranges := []transfer.Range{{Local: 2 * MaxSize, Length: length}, {Local: 2*MaxSize + tail, Remote: tail, Length: length}}
	read := c.editions.Read(ctx, transfer.Batch{Local: c.memory, Ranges: ranges})
	err := read.Wait()
	switch {
	case errors.Is(err, transfer.ErrReplaced):
		return c.readEdition(ctx, size)
	case err != nil:
		return fmt.Errorf("a Read of a replaced region: %w", err)
	}
	got := c.memory.Bytes()[2*MaxSize:]
	version, edition := read.Version(), binary.BigEndian.Uint64(got)>>32
	if edition < c.edition || version < c.version || (edition == c.edition) != (version == c.version) {
		return fmt.Errorf("%w: edition %d of version %d follows %d of %d", ErrCorrupt, edition, version, c.edition, c.version)
	}
	c.version, c.edition = version, edition
	for _, r := range ranges {
		for at := r.Remote; at < r.Remote+r.Length; at += wordSize {
			word := binary.BigEndian.Uint64(got[at:])
			if word != edition<<32|uint64(at/wordSize) {
				return fmt.Errorf("%w: edition %d has %#x at %d", ErrCorrupt, edition, word, at)
			}
		}
	}
	return nil
}

func (c *transferClient) Close() error {
	err := c.client.Close()
	<-c.client.Done()
	return errors.Join(err, c.memory.Close())
}
