package transfer

import (
	"cmp"
	"context"
	"crypto/tls"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

const (
	maxLinks = 64
	// maxBatches and maxRemotes limit what one client has unfinished, and open.
	maxBatches = 4096
	maxRemotes = 1 << 17
	// smallRegion is the size up to which a message costs less than getting a key.
	smallRegion = 32 << 10
	// grace is how long work that is no longer wanted may stay in flight, after which
	// its connection is ended.
	grace = 2 * time.Second

	defaultOutage  = 5 * time.Second
	defaultGone    = 10 * time.Second
	defaultReplace = 30 * time.Second
	// defaultHeartbeat leaves half a second of the two that a failover may take.
	defaultHeartbeat = 1500 * time.Millisecond
	// defaultReadDepth keeps a link busy with Reads of small pages.
	defaultReadDepth = 128
	// defaultMaxWindow is as many receive buffers of the default size as hold a whole quota.
	defaultMaxWindow = maxQuota / (4 << 10)
	// serverBacklog bounds the answers that a client which does not read makes us keep.
	serverBacklog = 16 << 20
)

// ServerConfig describes a server. The zero value is a good default.
type ServerConfig struct {
	// OnNotice gets each batch's notice, once, after all of the batch's bytes have
	// landed. It runs on the loop of the link that brought it, and must not block. The
	// bytes last until it returns, and the batch completes after that. If it panics,
	// the batch fails with conn.ErrPanic.
	OnNotice func(from Peer, notice []byte)
	// Prepare is called before a name that a client opens is looked up, and so may
	// publish it on demand. It has a goroutine of its own, and may block until ctx
	// ends. An error refuses the client, which is given its text.
	Prepare func(ctx context.Context, from Peer, name string) error
	// OnGone is called once for each Peer.Client, when that has closed, has had no link
	// for GoneTimeout, or the server closes, and after its calls of Prepare have returned.
	// It has a goroutine of its own, for which the server's Done waits.
	OnGone func(Peer)
	// GoneTimeout is how long a client without a link may take to return. Zero means 10 s.
	GoneTimeout time.Duration
	// ReplaceTimeout is how long batches may go on with a version that was replaced.
	// Zero means 30 s.
	ReplaceTimeout time.Duration
	// Conn tunes the connections. By default its ReadDepth is 128, its MaxWindow is
	// 8,192, and no message is lent. Its callbacks other than OnRequest must be unset,
	// as must PrivateData, Raw, Reconnect, NoRetry, Resume, MaxMessageSize and MaxBacklog.
	Conn conn.Config
}

// RegionConfig says who may do what with published memory.
type RegionConfig struct {
	// Access is conn.RemoteRead, conn.RemoteWrite or both.
	Access conn.Access
	// Allow, if not nil, returns the part of Access that a peer gets. It is asked for
	// each link on which a client uses the region, and for each listing, which leaves
	// out a region without rights. It runs off the loop, and may block.
	Allow func(Peer) conn.Access
	// Unpinned keeps the memory from ever being registered with a device, so that its
	// bytes always travel as messages. It suits a mapped file too large to pin.
	Unpinned bool
	// SharedKey lets a device without memory windows serve the region by one key, in
	// place of messages. Every peer of the reactor that guesses the key then has Access,
	// even a peer of another listener. It needs RemoteRead, and no Allow.
	SharedKey bool
}

// Peer is one link of a client, as the server sees it.
type Peer struct {
	// Client is the same on all the links of one client. One that returns after OnGone
	// has a new number.
	Client uint64
	Addr   netip.AddrPort
	// Credential is the client's ClientConfig.Credential. It must not be modified.
	Credential []byte
	// TLS describes the link's handshake, with the client's certificates, and is nil
	// without one. It must not be modified.
	TLS *tls.ConnectionState
}

// ClientConfig describes a client. The zero value is a good default.
type ClientConfig struct {
	// Credential, of up to 1 KiB, tells the server who we are. Only Conn.TLS
	// encrypts it.
	Credential []byte
	// Sources, if not empty, has for each address the IP address or interface to dial
	// it from, for a host with several adapters on one subnet.
	Sources []string
	// OutageTimeout is how long a batch, an Open or a List waits while no link works. Zero
	// means 5 s.
	OutageTimeout time.Duration
	// Conn tunes the connections, as in ServerConfig. Its HeartbeatTimeout, after which
	// a quiet link's work moves, defaults to 1.5 s.
	Conn conn.Config
}

// connConfig checks the application's settings, and adds those of both ends.
func connConfig(cfg conn.Config, addrs []string) (conn.Config, error) {
	switch {
	case len(addrs) == 0 || len(addrs) > maxLinks:
		return cfg, invalid("%d addresses; give 1 to %d", len(addrs), maxLinks)
	case slices.ContainsFunc(addrs, func(addr string) bool { return strings.Contains(addr, ",") }):
		// A dial would race such a list, and quietly make one link of it.
		return cfg, invalid("%q has a comma; each link's address is an element of its own", addrs)
	case cfg.OnOpen != nil || cfg.OnMessage != nil || cfg.OnWritable != nil || cfg.OnPeerClose != nil || cfg.OnPeerDrain != nil || cfg.OnClose != nil || cfg.OnDialError != nil:
		return cfg, invalid("of the callbacks in Conn, only OnRequest may be set")
	case cfg.PrivateData != nil || cfg.Raw != nil || cfg.Reconnect || cfg.NoRetry || cfg.MaxMessageSize != 0 || cfg.MaxBacklog != 0:
		return cfg, invalid("PrivateData, Raw, Reconnect, NoRetry, MaxMessageSize and MaxBacklog must not be set in Conn")
	case cfg.PortPair != 0:
		return cfg, invalid("PortPair must not be set in Conn, because a transfer uses every pair of ports")
	case cfg.Resume != 0:
		return cfg, invalid("Resume must not be set in Conn, because a transfer replaces its links itself")
	}
	cfg.MaxMessageSize, cfg.ReadDepth = maxMessage, cmp.Or(cfg.ReadDepth, defaultReadDepth)
	// Fetching a lent message would take a second round trip, and one of the few Reads.
	cfg.ReadThreshold, cfg.MaxWindow = cmp.Or(cfg.ReadThreshold, -1), cmp.Or(cfg.MaxWindow, defaultMaxWindow)
	return cfg, nil
}

func checkName(name string) error {
	if name == "" || len(name) > maxName {
		return invalid("a name has 1 to %d bytes, not %d", maxName, len(name))
	}
	return nil
}
