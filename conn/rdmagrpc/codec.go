package rdmagrpc

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"reflect"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// codec is any of gRPC's kinds of codec. unmarshal must not keep data.
type codec interface {
	marshal(into []byte, message any) ([]byte, error)
	unmarshal(data []byte, message any) error
}

// registeredCodec returns nil if there is none of that name.
func registeredCodec(name string) codec {
	if c := encoding.GetCodec(name); c != nil {
		return bytesCodec{c}
	}
	return adapt(encoding.GetCodecV2(name))
}

func defaultCodec() codec { return registeredCodec(protocodec.Name) }

func adapt(c encoding.CodecV2) codec {
	if c == nil {
		return nil
	}
	if t := reflect.TypeOf(c); t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "google.golang.org/grpc/encoding/proto" {
		return protoCodec{}
	}
	return buffersCodec{c}
}

// protoCodec does the work of gRPC's own codec, without its buffers.
type protoCodec struct{}

func (protoCodec) marshal(into []byte, message any) ([]byte, error) {
	m, err := asProto(message)
	if err != nil {
		return nil, err
	}
	return proto.MarshalOptions{}.MarshalAppend(into, m)
}

func (protoCodec) unmarshal(data []byte, message any) error {
	m, err := asProto(message)
	if err != nil {
		return err
	}
	return proto.Unmarshal(data, m)
}

func asProto(message any) (proto.Message, error) {
	switch m := message.(type) {
	case proto.Message:
		return m, nil
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(m), nil
	}
	return nil, fmt.Errorf("a %T is not a proto.Message", message)
}

// bytesCodec is an encoding.Codec or a grpc.Codec. It and buffersCodec get a copy of
// what they unmarshal, because gRPC lets them keep it.
type bytesCodec struct {
	inner interface {
		Marshal(message any) ([]byte, error)
		Unmarshal(data []byte, message any) error
	}
}

func (c bytesCodec) marshal(into []byte, message any) ([]byte, error) {
	data, err := c.inner.Marshal(message)
	return append(into, data...), err
}

func (c bytesCodec) unmarshal(data []byte, message any) error {
	return c.inner.Unmarshal(bytes.Clone(data), message)
}

type buffersCodec struct{ inner encoding.CodecV2 }

func (c buffersCodec) marshal(into []byte, message any) ([]byte, error) {
	data, err := c.inner.Marshal(message)
	if err != nil {
		return nil, err
	}
	defer data.Free()
	for _, part := range data {
		into = append(into, part.ReadOnlyData()...)
	}
	return into, nil
}

func (c buffersCodec) unmarshal(data []byte, message any) error {
	return c.inner.Unmarshal(mem.BufferSlice{mem.SliceBuffer(bytes.Clone(data))}, message)
}

// buffer holds one encoded message.
type buffer struct{ bytes []byte }

// maxKeptBuffer is the size of the largest buffer that is used again.
const maxKeptBuffer = 4 << 20

var buffers = sync.Pool{New: func() any { return new(buffer) }}

func (b *buffer) free() {
	if cap(b.bytes) <= maxKeptBuffer {
		buffers.Put(b)
	}
}

// format turns the messages of one call into bytes and back. Its errors are statuses.
type format struct {
	codec codec
	// compressor, if not nil, applies to every message that is not empty, both ways.
	compressor       encoding.Compressor
	maxSend, maxRecv int
}

func (f *format) encode(message any) (*buffer, error) {
	b := buffers.Get().(*buffer)
	if b.bytes = b.bytes[:0]; message == nil {
		return b, nil
	}
	var err error
	if b.bytes, err = f.codec.marshal(b.bytes, message); err != nil {
		return nil, status.Errorf(codes.Internal, "a message could not be marshalled: %v", err)
	}
	if f.compressor != nil && len(b.bytes) > 0 {
		if b, err = f.compress(b); err != nil {
			return nil, status.Errorf(codes.Internal, "a message could not be compressed: %v", err)
		}
	}
	if len(b.bytes) > f.maxSend {
		return nil, status.Errorf(codes.ResourceExhausted, "a message has %d bytes, and the limit for sending is %d", len(b.bytes), f.maxSend)
	}
	return b, nil
}

func (f *format) compress(plain *buffer) (*buffer, error) {
	defer plain.free()
	b := buffers.Get().(*buffer)
	out := bytes.NewBuffer(b.bytes[:0])
	w, err := f.compressor.Compress(out)
	if err == nil {
		_, err = w.Write(plain.bytes)
	}
	if err == nil {
		err = w.Close()
	}
	b.bytes = out.Bytes()
	return b, err
}

func (f *format) decode(data []byte, message any) (err error) {
	if f.compressor != nil && len(data) > 0 && len(data) <= f.maxRecv {
		if data, err = f.decompress(data); err != nil {
			return status.Errorf(codes.Internal, "a message could not be decompressed: %v", err)
		}
	}
	if len(data) > f.maxRecv {
		return status.Errorf(codes.ResourceExhausted, "a message has %d bytes or more, and the limit for receiving is %d", len(data), f.maxRecv)
	}
	if err := f.codec.unmarshal(data, message); err != nil {
		return status.Errorf(codes.Internal, "a message could not be unmarshalled: %v", err)
	}
	return nil
}

// decompress stops one byte past the limit.
func (f *format) decompress(data []byte) ([]byte, error) {
	r, err := f.compressor.Decompress(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	if closer, ok := r.(io.Closer); ok {
		defer closer.Close()
	}
	return io.ReadAll(io.LimitReader(r, min(int64(f.maxRecv), math.MaxInt64-1)+1))
}
