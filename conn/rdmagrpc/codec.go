package rdmagrpc

import (
	"bytes"
	"fmt"

	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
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
	c := encoding.GetCodec(name)
	if c != nil {
		return bytesCodec{c}
	}
	return adapt(encoding.GetCodecV2(name))
}

func defaultCodec() codec { return registeredCodec(protocodec.Name) }

func adapt(c encoding.CodecV2) codec {
	if c == nil {
		return nil
	}
	if packageOf(c) == "google.golang.org/grpc/encoding/proto" {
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
