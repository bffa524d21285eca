package main

import "github.com/rdmareactor/rdmareactor/conn"

func register(memory []byte, access conn.Access) *conn.Region {
	region, err := conn.Register(memory, access)
	must(err)
	return region
}

// swap sends our descriptor and returns the peer's.
func (m *managed) swap(ours conn.Descriptor) (theirs conn.Descriptor) {
	encoded, err := ours.MarshalBinary()
	must(err)
	must(m.SendWait(m.ctx, encoded))
	must(theirs.UnmarshalBinary(m.receive()))
	return theirs
}

// oneSided has each end Read the other's region and Write into its window.
func oneSided(e *end) {
	const size, offset = 3<<20 + 5, 11
	m := e.connect(conn.Config{MaxBacklog: 16 << 20})
	ours, theirs := e.seeds()

	source := register(payload(ours, size), conn.RemoteRead)
	described, err := m.Describe(e.ctx, source.All())
	must(err)
	sink := register(make([]byte, size-offset), conn.LocalWrite)
	must(m.Read(e.ctx, m.swap(described), offset, sink.Slice(0, 100), sink.Slice(100, size-offset-100)))
	expectBytes(sink.Bytes(), payload(theirs, size)[offset:])

	target := register(make([]byte, offset+size), conn.LocalWrite)
	window, err := m.Lend(e.ctx, target.All(), conn.RemoteWrite)
	must(err)
	remote := m.swap(window.Descriptor())
	must(m.Post(
		conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{source.All()}, Remote: remote, Offset: offset},
		conn.Op{Kind: conn.OpSend, Header: []byte("written"), Remote: remote, Invalidate: true, Fence: true, Solicited: true},
	))
	expectBytes(m.receive(), []byte("written"))
	expectBytes(target.Bytes(), append(make([]byte, offset), payload(theirs, size)...))
	<-window.Done()
	m.finish()
}
