package rdmagrpc

import (
	"bytes"
	"io"
	"math"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/status"
)

// buffer holds one encoded message.
type buffer struct{ bytes []byte }

// maxKeptBuffer is the size of the largest buffer that is used again.
const maxKeptBuffer = 16 << 20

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

func (f *format) compression() string {
	if f.compressor == nil {
		return ""
	}
	return f.compressor.Name()
}

func (f *format) encode(message any) (b *buffer, size sizes, err error) {
	b = buffers.Get().(*buffer)
	b.bytes = b.bytes[:0]
	if message == nil {
		return b, size, nil
	}
	b.bytes, err = f.codec.marshal(b.bytes, message)
	if err != nil {
		return nil, size, status.Errorf(codes.Internal, "a message could not be marshalled: %v", err)
	}
	size.plain = len(b.bytes)
	if f.compressor != nil && size.plain > 0 {
		b, err = f.compress(b)
		if err != nil {
			return nil, size, status.Errorf(codes.Internal, "a message could not be compressed: %v", err)
		}
	}
	size.compressed = len(b.bytes)
	if size.compressed > f.maxSend {
		return nil, size, status.Errorf(codes.ResourceExhausted, "a message has %d bytes, and the limit for sending is %d", size.compressed, f.maxSend)
	}
	return b, size, nil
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

func (f *format) decode(data []byte, message any) (size sizes, err error) {
	size.compressed = len(data)
	if f.compressor != nil && len(data) > 0 && len(data) <= f.maxRecv {
		data, err = f.decompress(data)
		if err != nil {
			return size, status.Errorf(codes.Internal, "a message could not be decompressed: %v", err)
		}
	}
	size.plain = len(data)
	if len(data) > f.maxRecv {
		return size, status.Errorf(codes.ResourceExhausted, "a message has %d bytes or more, and the limit for receiving is %d", len(data), f.maxRecv)
	}
	err = f.codec.unmarshal(data, message)
	if err != nil {
		return size, status.Errorf(codes.Internal, "a message could not be unmarshalled: %v", err)
	}
	return size, nil
}

// decompress stops one byte past the limit.
func (f *format) decompress(data []byte) ([]byte, error) {
	r, err := f.compressor.Decompress(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	closer, ok := r.(io.Closer)
	if ok {
		defer closer.Close()
	}
	return io.ReadAll(io.LimitReader(r, min(int64(f.maxRecv), math.MaxInt64-1)+1))
}
