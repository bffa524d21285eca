package iwarp

import (
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type datagramID struct{ verbs.ID }
type address struct{}

func (s *stack) newDatagramID() *datagramID  { return nil }
func (*datagramID) announce(netip.Addr) bool { return true }
func (*domain) CreateAddress(verbs.Peer) (verbs.Address, error) {
	return nil, unsupported("datagrams")
}
func (*domain) Sender(verbs.Completion, []byte, int) (verbs.Peer, error) {
	return verbs.Peer{}, unsupported("datagrams")
}
