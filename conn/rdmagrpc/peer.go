package rdmagrpc

import (
	"crypto/tls"
	"net"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/rdmareactor/rdmareactor/conn"
)

// peerOf has *net.TCPAddr addresses, which is what code written for gRPC expects.
func peerOf(c *conn.Conn) *peer.Peer {
	info := c.Info()
	return &peer.Peer{Addr: net.TCPAddrFromAddrPort(info.Remote), LocalAddr: net.TCPAddrFromAddrPort(info.Local), AuthInfo: authInfo(info.TLS)}
}

// authInfo takes nil for a connection without TLS.
func authInfo(state *tls.ConnectionState) credentials.AuthInfo {
	if state == nil {
		return insecureInfo{credentials.CommonAuthInfo{SecurityLevel: credentials.NoSecurity}}
	}
	info := credentials.TLSInfo{State: *state, CommonAuthInfo: credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}}
	// A SPIFFE id must be the certificate's only URI.
	certs := state.PeerCertificates
	if len(certs) > 0 && len(certs[0].URIs) == 1 {
		id := certs[0].URIs[0]
		if id.Scheme == "spiffe" && id.User == nil && id.Host != "" && id.Path != "" {
			info.SPIFFEID = id
		}
	}
	return info
}

type insecureInfo struct{ credentials.CommonAuthInfo }

func (insecureInfo) AuthType() string { return "insecure" }
