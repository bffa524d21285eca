package rdmagrpc

import (
	"net"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/rdmareactor/rdmareactor/conn"
)

// peerOf has *net.TCPAddr addresses, which is what code written for gRPC expects.
func peerOf(c *conn.Conn) *peer.Peer {
	info := c.Info()
	return &peer.Peer{Addr: net.TCPAddrFromAddrPort(info.Remote), LocalAddr: net.TCPAddrFromAddrPort(info.Local), AuthInfo: plainText}
}

// insecureInfo is the AuthInfo of a connection without TLS.
type insecureInfo struct{ credentials.CommonAuthInfo }

func (insecureInfo) AuthType() string { return "insecure" }

var plainText = insecureInfo{credentials.CommonAuthInfo{SecurityLevel: credentials.NoSecurity}}
