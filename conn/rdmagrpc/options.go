package rdmagrpc

import (
	"cmp"
	"reflect"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/status"
)

// apply acts on the options that come before a call, and keeps all for finish.
func (k *clientCall) apply(options []grpc.CallOption) error {
	var codecName, compressorName string
	k.options = options
	for _, option := range options {
		switch o := option.(type) {
		case grpc.StaticMethodCallOption, grpc.EmptyCallOption,
			grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption:
		case grpc.MaxRetryRPCBufferSizeCallOption:
			// A stream keeps no messages to send again, so it is within any limit.
		case *Bulk:
			k.bulk = o
		case Bulk:
			return status.Error(codes.Internal, "the call option is a pointer to a Bulk")
		case grpc.FailFastCallOption:
			k.waitForReady = !o.FailFast
		case grpc.MaxRecvMsgSizeCallOption:
			k.maxRecv = o.MaxRecvMsgSize
		case grpc.MaxSendMsgSizeCallOption:
			k.maxSend = o.MaxSendMsgSize
		case grpc.PerRPCCredsCallOption:
			k.credentials = o.Creds
		case grpc.AuthorityOverrideCallOption:
			k.authority = o.Authority
		case grpc.CompressorCallOption:
			compressorName = o.CompressorType
		case grpc.ContentSubtypeCallOption:
			k.subtype = o.ContentSubtype
		case grpc.ForceCodecCallOption:
			k.codec, codecName = bytesCodec{o.Codec}, o.Codec.Name()
		case grpc.ForceCodecV2CallOption:
			k.codec, codecName = adapt(o.CodecV2), o.CodecV2.Name()
		case grpc.CustomCodecCallOption:
			k.codec, codecName = bytesCodec{o.Codec}, ""
		default:
			if isGRPCs(option) {
				return status.Errorf(codes.Internal, "rdmagrpc does not support the call option %T", option)
			}
		}
	}
	switch {
	case k.codec != nil:
		k.subtype = cmp.Or(k.subtype, strings.ToLower(codecName))
	case k.subtype == "":
		k.codec = k.client.codec
	default:
		k.codec = registeredCodec(k.subtype)
		if k.codec == nil {
			return status.Errorf(codes.Internal, "no codec is registered for the content subtype %q", k.subtype)
		}
	}
	if compressorName != "" && compressorName != encoding.Identity {
		k.compressor = encoding.GetCompressor(compressorName)
		if k.compressor == nil {
			return status.Errorf(codes.Internal, "no compressor %q is registered", compressorName)
		}
	}
	return nil
}

// isGRPCs tells gRPC's own options from those that an interceptor has defined for itself,
// which ask nothing of the transport.
func isGRPCs(option grpc.CallOption) bool {
	return option == nil || packageOf(option) == packageOf(grpc.EmptyCallOption{})
}

// packageOf returns the path of the package that defines a value's type, or the one it points to.
func packageOf(value any) string {
	t := reflect.TypeOf(value)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.PkgPath()
}
