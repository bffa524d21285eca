package rdmagrpc

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// The keys that this package uses itself. A call sends them only when it needs to.
const (
	keyAuthority   = ":authority"
	keyContentType = "content-type"
	keyEncoding    = "grpc-encoding"
	keyMessage     = "grpc-message"
	keyDetails     = "grpc-status-details-bin"
)

const contentType = "application/grpc"

// reserved reports whether gRPC keeps a key for its transport. Such keys are left out, so
// that a proxy can pass on all the metadata that it was given.
func reserved(key string) bool {
	switch key {
	case keyContentType, keyEncoding, keyMessage, "grpc-message-type", "grpc-status", "grpc-timeout", "te", "user-agent":
		return true
	}
	return strings.HasPrefix(key, ":")
}

// merge adds an application's metadata to what is to be sent, which may be nil.
func merge(into rpc.Metadata, md metadata.MD) rpc.Metadata {
	for key, values := range md {
		if key = strings.ToLower(key); !reserved(key) {
			into = with(into, key, values...)
		}
	}
	return into
}

func with(m rpc.Metadata, key string, values ...string) rpc.Metadata {
	if m == nil {
		m = make(rpc.Metadata)
	}
	m[key] = append(m[key], values...)
	return m
}

func first(m rpc.Metadata, key string) string {
	if values := m[key]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// validate holds metadata to gRPC's rules, so that what works here also works there.
func validate(md metadata.MD) error {
	for key, values := range md {
		if reserved(key) {
			continue
		}
		if key == "" || strings.Trim(key, "abcdefghijklmnopqrstuvwxyz0123456789.-_") != "" {
			return status.Errorf(codes.Internal, "the metadata key %q is not made of a-z, 0-9, '.', '-' and '_'", key)
		}
		if strings.HasSuffix(key, "-bin") {
			continue
		}
		for _, value := range values {
			if strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }) {
				return status.Errorf(codes.Internal, "a value of the metadata key %q is not printable ASCII; end the key in -bin", key)
			}
		}
	}
	return nil
}
