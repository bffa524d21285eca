package transfer

import (
	"runtime/debug"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
)

// maxLoading is how many threads of a server may wait for the pages of files.
const maxLoading = 1024

// messageBuffers holds room for the largest message.
var messageBuffers = sync.Pool{New: func() any { return new([maxMessage]byte) }}

// copyGuarded is copy for the application's memory, which may be a mapping whose
// file has shrunk. It reports false after a fault.
func copyGuarded(to, from []byte) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { ok = recover() == nil }()
	copy(to, from)
	return true
}

// queueSlice keeps a Get, Put or Load off the loop, since its pages may be on a disk.
func (a *accepted) queueSlice(request *conn.Retained) error {
	err := a.offload(&a.copiers, func() {
		defer request.Release()
		buffer := messageBuffers.Get().(*[maxMessage]byte)
		defer messageBuffers.Put(buffer)
		reply, err := a.serveSlice(request.Bytes(), buffer)
		switch {
		case a.ctx.Err() != nil:
		case err != nil:
			a.drop(err)
		default:
			// It fails only on a connection that is ending.
			_ = a.conn.SendWait(a.ctx, reply)
		}
	})
	if err != nil {
		request.Release()
	}
	return err
}

func (a *accepted) serveSlice(request []byte, buffer *[maxMessage]byte) (reply []byte, err error) {
	m, err := parse(request)
	if err != nil {
		return nil, err
	}
	p, err := a.acquire(m)
	if err != nil {
		return nil, err
	}
	defer p.drop()
	parts := make([][]byte, m.size)
	for i := range parts {
		offset, length := m.extent(i)
		if offset > uint64(len(p.mem)) || length > uint64(len(p.mem))-offset {
			return nil, violation("%d bytes at offset %d are outside a region of %d", length, offset, len(p.mem))
		}
		parts[i] = p.mem[offset:][:length]
	}
	p.load(parts)
	reply, ok := message{kind: kindAck, id: m.id}.append(buffer[:0]), true
	if m.kind == kindPut {
		ok = a.put(parts, m.data())
	}
	for i := 0; m.kind == kindGet && ok && i < len(parts); i++ {
		ok = copyGuarded(buffer[len(reply):], parts[i])
		reply = reply[:len(reply)+len(parts[i])]
	}
	if !ok {
		reply = message{kind: kindAck, id: m.id, code: statusFault}.append(buffer[:0])
	}
	return reply, nil
}

// acquire keeps the memory that a slice names from being given back, until drop.
func (a *accepted) acquire(m message) (*Publication, error) {
	need := conn.RemoteRead | conn.RemoteWrite
	switch m.kind {
	case kindGet:
		need = conn.RemoteRead
	case kindPut:
		need = conn.RemoteWrite
	default:
	}
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	g := a.grants[m.ref]
	if g == nil || g.access&need == 0 {
		return nil, violation("an access that was not granted")
	}
	g.publication.copying++
	return g.publication, nil
}

func (p *Publication) drop() {
	p.server.mu.Lock()
	defer p.server.mu.Unlock()
	p.copying--
	p.releaseIfUnused()
}

// load brings a file's pages into memory by a system call. A goroutine that waited in a
// page fault would keep its processor from all the others.
func (p *Publication) load(parts [][]byte) {
	if len(p.mem) <= smallRegion {
		// That costs less than finding out what the memory is.
		parts = [][]byte{p.mem}
	} else if !p.mapsFile() {
		return
	}
	p.server.loading <- struct{}{}
	defer func() { <-p.server.loading }()
	loadPages(parts)
}

func (a *accepted) put(parts [][]byte, data []byte) bool {
	a.putting.RLock()
	defer a.putting.RUnlock()
	if a.ctx.Err() != nil {
		// A Fence may have been confirmed.
		return false
	}
	for _, part := range parts {
		if !copyGuarded(part, data) {
			return false
		}
		data = data[len(part):]
	}
	return true
}
