package rdmagrpc

import (
	"context"
	"maps"
	"net"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// authorize checks the call's authority against the server that has been chosen, and
// returns the metadata of its credentials.
func (k *clientCall) authorize(ctx context.Context, server credentials.AuthInfo) (rpc.Metadata, error) {
	authority := k.client.authority
	if k.authority != "" {
		authority = k.authority
		info, secure := server.(credentials.TLSInfo)
		if secure {
			err := info.ValidateAuthority(authority)
			if err != nil {
				return nil, status.Errorf(codes.Unavailable, "the server is not the authority %q: %v", authority, err)
			}
		}
	}
	ctx = credentials.NewContextWithRequestInfo(ctx, credentials.RequestInfo{Method: k.method, AuthInfo: server})
	audience := "https://" + strings.TrimSuffix(authority, ":443") + k.method[:strings.LastIndexByte(k.method, '/')]

	// Of the client's credentials that give one key, the last wins. The call's add to that.
	last := make(map[string]string)
	for _, each := range k.client.cfg.Credentials {
		pairs, err := ask(ctx, each, server, audience, codes.Unauthenticated)
		if err != nil {
			return nil, err
		}
		maps.Copy(last, pairs)
	}
	md := withPairs(nil, last)
	if k.credentials == nil {
		return md, nil
	}
	pairs, err := ask(ctx, k.credentials, server, audience, codes.Internal)
	return withPairs(md, pairs), err
}

func withPairs(md rpc.Metadata, pairs map[string]string) rpc.Metadata {
	for key, value := range pairs {
		if !reserved(key) {
			md = with(md, key, value)
		}
	}
	return md
}

// ask returns the metadata of some credentials, with its keys in lower case. An error of
// theirs that is no status gets the code that gRPC gives it, which depends on where they were set.
func ask(ctx context.Context, source credentials.PerRPCCredentials, server credentials.AuthInfo, audience string, failure codes.Code) (map[string]string, error) {
	if source.RequireTransportSecurity() && credentials.CheckSecurityLevel(server, credentials.PrivacyAndIntegrity) != nil {
		return nil, status.Error(codes.Unauthenticated, "the credentials need transport security; set Conn.TLS")
	}
	given, err := source.GetRequestMetadata(ctx, audience)
	if err != nil {
		return nil, credentialsStatus(err, failure)
	}
	pairs := make(map[string]string, len(given))
	for key, value := range given {
		pairs[strings.ToLower(key)] = value
	}
	return pairs, nil
}

func credentialsStatus(err error, failure codes.Code) error {
	st, ok := status.FromError(err)
	if ok {
		switch st.Code() {
		case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted, codes.OutOfRange, codes.DataLoss:
			// A caller would take these for the service's own.
			failure = codes.Internal
		default:
			return err
		}
	}
	return status.Errorf(failure, "the credentials failed: %v", err)
}

// resolveAuthority returns the name of the service, given the first address that was
// dialled. As in gRPC, a ServerName replaces that, and may have a port.
func (c *ClientConfig) resolveAuthority(dialled string) string {
	if c.Conn.TLS == nil || c.Conn.TLS.ServerName == "" {
		return dialled
	}
	authority := c.Conn.TLS.ServerName
	host, _, err := net.SplitHostPort(authority)
	if err == nil {
		c.Conn.TLS = c.Conn.TLS.Clone()
		c.Conn.TLS.ServerName = host
	}
	return authority
}
