package transfer

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn"
)

// lendableOn reports whether a key for the region is worth trying on a connection.
func (p *Publication) lendableOn(info conn.Info) bool {
	if p.cfg.Unpinned || len(p.mem) == 0 || keysFor(len(p.mem)) > maxKeys || info.TLS != nil {
		return false
	}
	return info.Capabilities.Windows || p.cfg.SharedKey
}

// register makes the regions at the first Lend. It pins nothing.
func (p *Publication) register() (err error) {
	if p.private != nil {
		return nil
	}
	var local conn.Access
	if p.cfg.Access&conn.RemoteWrite != 0 {
		local = conn.LocalWrite
	}
	p.private, err = conn.Register(p.mem, local)
	if err == nil && p.cfg.SharedKey {
		p.shared, err = conn.Register(p.mem, p.cfg.Access)
	}
	return err
}

// lend answers a Lend. Any failure, such as the locked-memory limit, means no keys, so
// that the bytes travel as messages.
func (g *grant) lend() error {
	p, info := g.publication, g.conn.Info()
	g.lent = true
	if !p.lendableOn(info) || p.register() != nil {
		g.tell(message{kind: kindKeys, id: g.handle})
		return nil
	}
	return g.offload(&g.lenders, func() {
		answer := message{kind: kindKeys, id: g.handle}
		// Any other device has pinned the pages.
		if info.Capabilities.InProcess && p.mapsFile() {
			answer.code = loadFirst
		}
		var windows []*conn.Window
		answer.body, windows = g.expose()
		g.server.mu.Lock()
		defer g.server.mu.Unlock()
		g.windows = append(g.windows, windows...)
		if g.ended || !g.lent {
			g.revoke()
			return
		}
		g.tell(answer)
	})
}

// expose returns the encoded keys by which this peer reaches the region.
func (g *grant) expose() (keys []byte, windows []*conn.Window) {
	p := g.publication
	keys, err := describeParts(p.private, func(part conn.Slice) (conn.Descriptor, error) {
		w, err := g.conn.Lend(g.ctx, part, g.access)
		if err != nil {
			return conn.Descriptor{}, err
		}
		windows = append(windows, w)
		return w.Descriptor(), nil
	})
	if err == nil {
		return keys, windows
	}
	revokeAll(windows)
	if errors.Is(err, errors.ErrUnsupported) && p.shared != nil {
		keys, err = describeParts(p.shared, func(part conn.Slice) (conn.Descriptor, error) { return g.conn.Describe(g.ctx, part) })
	}
	if err != nil && g.ctx.Err() == nil {
		g.server.telemetry.logger().Info("a region's bytes travel as messages", "region", p.name, "remote", g.peer.Addr, "cause", err)
	}
	return keys, nil
}

func describeParts(region *conn.Region, describe func(conn.Slice) (conn.Descriptor, error)) (keys []byte, err error) {
	size := len(region.Bytes())
	for i := range keysFor(size) {
		d, err := describe(region.Slice(i*keySpan, min(keySpan, size-i*keySpan)))
		if err != nil {
			return nil, err
		}
		keys, _ = d.AppendBinary(keys)
	}
	return keys, nil
}

func (g *grant) revoke() {
	revokeAll(g.windows)
	g.windows, g.lent = nil, false
}

func revokeAll(windows []*conn.Window) {
	for _, w := range windows {
		w.RevokeFunc(nil)
	}
}
