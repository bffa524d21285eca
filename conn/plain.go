package conn

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
)

// maxSilence is the longest that the embedded provider waits for a client's first bytes.
const maxSilence = 5 * time.Second

// PlainConfig lets a listener's port also serve the clients that know only TCP. They are
// told apart by their first bytes. The listener's TLS, MaxConns, MaxHandshakes and Pause
// apply to them.
type PlainConfig struct {
	// Serve is called with each such client, on a goroutine of its own, and must see to
	// it that c is closed. No shutdown waits for c or closes it. It is a *net.TCPConn,
	// which with MaxConns is embedded in a type that counts it. With TLS it is a
	// *tls.Conn whose handshake is complete.
	Serve func(c net.Conn)
	// Admit, if not nil, is asked first, on that goroutine. A plain client makes no request,
	// so a listener that has OnRequest must have Admit too.
	Admit func(remote netip.AddrPort) bool
	// SilentAfter is for protocols in which the server speaks first: a client that has
	// sent nothing for this long is served as a plain one. It is from 1 ms to 5 s, and must
	// be well over the time that a lost packet delays a dial. Zero closes such a client
	// after 5 s.
	SilentAfter time.Duration
}

// plainConfig needs the config as the application gave it. Without Plain it returns nil.
func (c *Config) plainConfig() (*connect.PlainConfig, error) {
	p := c.Plain
	switch {
	case p == nil:
		return nil, nil
	case p.Serve == nil:
		return nil, errors.New("a listener with Plain needs Plain.Serve")
	case c.OnRequest != nil && p.Admit == nil:
		return nil, errors.New("a plain TCP client makes no request for OnRequest to judge; set Plain.Admit too")
	case p.SilentAfter != 0 && (p.SilentAfter < time.Millisecond || p.SilentAfter > maxSilence):
		return nil, fmt.Errorf("SilentAfter is %v; use 1ms to %v, or 0 for never", p.SilentAfter, maxSilence)
	}
	return &connect.PlainConfig{Serve: p.Serve, Admit: p.Admit, Silence: p.SilentAfter, TLS: forPlainClients(c.TLS), Counted: c.MaxConns != 0}, nil
}

// forPlainClients holds them to TLS 1.3 like the others, unless the application has named
// an older version.
func forPlainClients(cfg *tls.Config) *tls.Config {
	if cfg == nil {
		return nil
	}
	cfg = cfg.Clone()
	if cfg.MinVersion == 0 {
		cfg.MinVersion = tls.VersionTLS13
	}
	choose := cfg.GetConfigForClient
	if choose != nil {
		cfg.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			chosen, err := choose(hello)
			return forPlainClients(chosen), err
		}
	}
	return cfg
}
