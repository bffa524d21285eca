package rdmagrpc

import (
	"context"
	"reflect"
	"strings"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// The keys that this package uses itself. A call sends them only when it needs to.
const (
	keyAuthority   = ":authority"
	keyHost        = "host"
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
		key = strings.ToLower(key)
		if !reserved(key) {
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
	values := m[key]
	if len(values) > 0 {
		return values[0]
	}
	return ""
}

// validate holds metadata to gRPC's rules, so that what works here also works there.
func validate(md metadata.MD) error {
	for key, values := range md {
		if strings.HasPrefix(key, ":") {
			continue
		}
		err := validateKey(key)
		if err != nil {
			return err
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

func validateKey(key string) error {
	if key == "" || key[0] != ':' && strings.Trim(key, "abcdefghijklmnopqrstuvwxyz0123456789.-_") != "" {
		return status.Errorf(codes.Internal, "the metadata key %q is not made of a-z, 0-9, '.', '-' and '_'", key)
	}
	return nil
}

// outgoing returns a call's metadata, or the error that gRPC has for it.
func outgoing(ctx context.Context) (metadata.MD, error) {
	given := ctx.Value(outgoingKey)
	if given == nil {
		return nil, nil
	}
	// FromOutgoingContext folds the case of keys, and so would keep either of "x-user" and
	// "X-User" at random. gRPC has no other way to see them as they were given.
	for keys := reflect.ValueOf(given).FieldByName("md").MapRange(); keys.Next(); {
		err := validateKey(keys.Key().String())
		if err != nil {
			return nil, err
		}
	}
	md, _ := metadata.FromOutgoingContext(ctx)
	return md, validate(md)
}

// checkReceived holds a peer's metadata to the rules of HTTP/2, which guard stock gRPC.
func checkReceived(md rpc.Metadata) error {
	for key, values := range md {
		if key == keyMessage {
			continue
		}
		name := strings.TrimPrefix(key, ":")
		if !httpguts.ValidHeaderFieldName(name) || name != strings.ToLower(name) {
			return status.Errorf(codes.Internal, "the peer sent the malformed metadata key %q", key)
		}
		for _, value := range values {
			if !strings.HasSuffix(key, "-bin") && !httpguts.ValidHeaderFieldValue(value) {
				return status.Errorf(codes.Internal, "the peer sent a control character under the metadata key %q", key)
			}
		}
	}
	return nil
}

// cleanRequest refuses or drops what gRPC keeps from a handler.
func cleanRequest(md rpc.Metadata) error {
	err := checkReceived(md)
	switch {
	case err != nil:
		return err
	case len(md[keyAuthority]) > 1 || len(md[keyHost]) > 1 || len(md[keyContentType]) > 1:
		return status.Error(codes.Internal, "a call may have only one authority, host and content type")
	case md["connection"] != nil:
		return status.Error(codes.Internal, `a call may not have the metadata key "connection"`)
	}
	for key := range md {
		if key == keyHost || reserved(key) && key != keyAuthority && key != keyContentType {
			delete(md, key)
		}
	}
	return nil
}
