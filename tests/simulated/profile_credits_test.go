//go:build linux

package simulated

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// A message that finds no receive ends an iWARP connection. So on a shared queue, a peer
// that ignores its credits could end those of others.
func TestReceiveQueuesAreSharedOnlyWhereASendIsRetried(t *testing.T) {
	for transport, shared := range map[verbs.Transport]bool{verbs.RoCE: true, verbs.IWARP: false} {
		n := newNetwork(t, transport)
		c := n.host(setup{}).dial(n.host(setup{}).listen(conn.Config{}), conn.Config{})
		if !c.Info().Capabilities.SRQ || (n.Live().SRQs > 0) != shared {
			t.Errorf("on %s there are %d shared receive queues", transport, n.Live().SRQs)
		}
	}
}
