package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
)

// A call's flags say which optional fields follow its header, in this order.
const (
	hasTimeout = 1 << iota
	hasBuffer
	hasTrace
	hasMetadata
	// isStream has no field.
	isStream
)

const (
	timeoutSize = 8
	// traceSize covers the trace id, span id, flags and the length of the state.
	traceSize = 16 + 8 + 1 + 2
)

// Call is a Call frame but for its method and body. Zero fields are left out.
type Call struct {
	ID      uint64
	Timeout time.Duration
	Buffer  conn.Descriptor
	Trace   trace.SpanContext
	// The Size of Metadata has been checked.
	Metadata Metadata
	Stream   bool
}

// Append appends the frame. The method has 1 to MaxMethod bytes.
func (c *Call) Append(b []byte, method string, body []byte) []byte {
	flags := len(b) + 1
	b = Header{Kind: KindCall, ID: c.ID}.append(b)
	if c.Timeout > 0 {
		b[flags] |= hasTimeout
		b = binary.BigEndian.AppendUint64(b, uint64(c.Timeout))
	}
	if c.Buffer.Length > 0 {
		b[flags] |= hasBuffer
		b, _ = c.Buffer.AppendBinary(b)
	}
	if c.Trace.IsValid() {
		b[flags] |= hasTrace
		b = appendTrace(b, c.Trace)
	}
	if len(c.Metadata) > 0 {
		b[flags] |= hasMetadata
		b = c.Metadata.append(b)
	}
	if c.Stream {
		b[flags] |= isStream
	}
	return append(append(append(b, byte(len(method))), method...), body...)
}

func appendTrace(b []byte, span trace.SpanContext) []byte {
	traceID, spanID, state := span.TraceID(), span.SpanID(), span.TraceState().String()
	if len(state) > MaxTraceState {
		state = ""
	}
	b = append(append(append(b, traceID[:]...), spanID[:]...), byte(span.TraceFlags()))
	return append(binary.BigEndian.AppendUint16(b, uint16(len(state))), state...)
}

// SetTimeout replaces the timeout of a frame that has one.
func SetTimeout(frame []byte, timeout time.Duration) {
	binary.BigEndian.PutUint64(frame[HeaderSize:], uint64(max(1, timeout)))
}

// SetBuffer replaces the buffer of a frame that has one.
func SetBuffer(frame []byte, buffer conn.Descriptor) {
	at := HeaderSize
	if frame[1]&hasTimeout != 0 {
		at += timeoutSize
	}
	_, _ = buffer.AppendBinary(frame[:at])
}

// Parse reads what follows a Call's header into a zero c.
func (c *Call) Parse(h Header, rest []byte) (method, body []byte, err error) {
	if h.Flags&^(hasTimeout|hasBuffer|hasTrace|hasMetadata|isStream) != 0 {
		return nil, nil, fmt.Errorf("a call has unknown flags %#x", h.Flags)
	}
	c.ID, c.Stream = h.ID, h.Flags&isStream != 0
	if h.Flags&hasTimeout != 0 {
		if len(rest) < timeoutSize {
			return nil, nil, errShort
		}
		if c.Timeout, rest = time.Duration(binary.BigEndian.Uint64(rest)), rest[timeoutSize:]; c.Timeout <= 0 {
			return nil, nil, errors.New("a call's timeout is not positive")
		}
	}
	if h.Flags&hasBuffer != 0 {
		if len(rest) < conn.DescriptorSize {
			return nil, nil, errShort
		}
		_ = c.Buffer.UnmarshalBinary(rest[:conn.DescriptorSize])
		if rest = rest[conn.DescriptorSize:]; c.Buffer.Length == 0 {
			return nil, nil, errors.New("a call's buffer is empty")
		}
	}
	if h.Flags&hasTrace != 0 {
		if c.Trace, rest, err = parseTrace(rest); err != nil {
			return nil, nil, err
		}
	}
	if h.Flags&hasMetadata != 0 {
		if c.Metadata, rest, err = ParseMetadata(rest); err != nil {
			return nil, nil, err
		}
	}
	if len(rest) == 0 || len(rest) <= int(rest[0]) {
		return nil, nil, errShort
	}
	end := 1 + int(rest[0])
	if end == 1 {
		return nil, nil, errors.New("a call names no method")
	}
	return rest[1:end], rest[end:], nil
}

func parseTrace(b []byte) (span trace.SpanContext, rest []byte, err error) {
	if len(b) < traceSize {
		return span, nil, errShort
	}
	cfg := trace.SpanContextConfig{TraceID: trace.TraceID(b), SpanID: trace.SpanID(b[16:]), TraceFlags: trace.TraceFlags(b[24]), Remote: true}
	size, rest := int(binary.BigEndian.Uint16(b[25:])), b[traceSize:]
	if size > len(rest) {
		return span, nil, errShort
	}
	if size > 0 && size <= MaxTraceState {
		// As in W3C Trace Context, a state that makes no sense is dropped.
		cfg.TraceState, _ = trace.ParseTraceState(string(rest[:size]))
	}
	return trace.NewSpanContext(cfg), rest[size:], nil
}
