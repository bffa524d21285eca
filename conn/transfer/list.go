package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"time"
)

const (
	maxListings    = 1024
	maxListingSize = 256 << 20
	// listingPage is the size from which a Listed is sent.
	listingPage = 60 << 10
	// namesPerLock is how many names a listing looks at before it lets the loops in.
	namesPerLock = 1024
)

// Entry describes a published region.
type Entry struct {
	Name    string
	Size    int
	Version uint64
}

// listing is a call of List.
type listing struct {
	prefix string
	done   chan struct{}
	err    error
	// via is the connection that was asked, by the request with this id.
	via     *connection
	id      uint64
	entries []Entry
	size    int
	blocked time.Duration
}

// List returns the published regions whose names start with prefix and on which this
// client has a right, sorted by name. It takes one round trip.
func (c *Client) List(ctx context.Context, prefix string) ([]Entry, error) {
	l := &listing{prefix: prefix, done: make(chan struct{})}
	err := c.startListing(ctx, l)
	if err == nil {
		select {
		case <-l.done:
		case <-ctx.Done():
			c.locked(func() { c.endListing(l, ctx.Err()) })
		}
		err = l.err
	}
	if err != nil {
		return nil, fmt.Errorf("list %.100q: %w", prefix, err)
	}
	return l.entries, nil
}

func (c *Client) startListing(ctx context.Context, l *listing) (err error) {
	c.locked(func() {
		err = c.mayCall(ctx)
		switch {
		case err != nil:
		case len(l.prefix) > maxName:
			err = invalid("a prefix has up to %d bytes, not %d", maxName, len(l.prefix))
		case len(c.listings) == maxListings:
			err = tooMany(maxListings, "unfinished listings", "wait for some")
		default:
			c.listings = append(c.listings, l)
		}
	})
	return err
}

func (c *Client) endListing(l *listing, err error) {
	i := slices.Index(c.listings, l)
	if i >= 0 {
		c.listings, l.err = slices.Delete(c.listings, i, i+1), err
		close(l.done)
	}
}

// sendListings asks for those that are new, or whose connection has ended.
func (c *Client) sendListings() {
	for _, l := range c.listings {
		if l.via != nil && l.via.up {
			continue
		}
		l.via, l.id, l.entries, l.size = c.preferred(), c.nextSerial(), nil, 0
		if l.via != nil {
			l.via.send(message{kind: kindList, id: l.id, body: []byte(l.prefix)})
		}
	}
}

var errLongListing = errors.New("the listing exceeds 256 MiB; use a longer prefix")

func (k *connection) listed(m message) (err error) {
	c := k.client
	i := slices.IndexFunc(c.listings, func(l *listing) bool { return l.id == m.id })
	if i < 0 {
		return nil
	}
	l := c.listings[i]
	l.entries, err = m.appendEntries(l.entries)
	l.size += len(m.body)
	switch {
	case err != nil:
	case l.size > maxListingSize:
		c.endListing(l, errLongListing)
	case len(m.body) == 0:
		c.endListing(l, statusError(m))
	}
	return err
}

// list answers a List with pages of entries, and then an empty one.
func (a *accepted) list(id uint64, prefix string) {
	if a.ctx.Err() != nil {
		return
	}
	found, last := a.server.withPrefix(prefix), message{kind: kindListed, id: id}
	denied := func(p *Publication) bool { return p.cfg.Allow != nil && p.cfg.Allow(a.peer)&p.cfg.Access == 0 }
	if a.server.telemetry.isolate("Allow", func() { found = slices.DeleteFunc(found, denied) }) != nil {
		found, last.code = nil, statusPanic
	}
	slices.SortFunc(found, func(p, q *Publication) int { return strings.Compare(p.name, q.name) })
	for len(found) > 0 {
		page := last.encode()
		for ; len(found) > 0 && len(page) < listingPage; found = found[1:] {
			page = appendEntry(page, Entry{Name: found[0].name, Size: len(found[0].mem), Version: found[0].version})
		}
		if a.conn.SendWait(a.ctx, page) != nil {
			return
		}
	}
	_ = a.conn.SendWait(a.ctx, last.encode())
}

func (s *Server) withPrefix(prefix string) []*Publication {
	// A name that is withdrawn and published again meanwhile can come up twice.
	found, seen := map[string]*Publication{}, 0
	s.mu.Lock()
	for name, p := range s.published {
		if strings.HasPrefix(name, prefix) {
			found[name] = p
		}
		seen++
		if seen%namesPerLock == 0 {
			s.mu.Unlock()
			runtime.Gosched()
			s.mu.Lock()
		}
	}
	s.mu.Unlock()
	return slices.Collect(maps.Values(found))
}
