package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
)

// A call's flags say which optional fields it starts with, in this order.
const (
	hasTimeout = 1 << iota
	hasMemory
	hasTrace
	hasBaggage
	hasMetadata
	// IsStream has no field.
	IsStream
	allFlags = IsStream<<1 - 1
)

const (
	timeoutSize = 8
	memorySize  = 1 + conn.DescriptorSize
	// traceSize covers the trace id, the span id and the flags.
	traceSize = 16 + 8 + 1
)

// Memory is what a caller offers beside its call. Without a key only its Length counts,
// and its bytes travel as messages.
type Memory struct {
	conn.Descriptor
	Keyed bool
}

func (m Memory) append(b []byte) []byte {
	var keyed byte
	if m.Keyed {
		keyed = 1
	}
	b, _ = m.AppendBinary(append(b, keyed))
	return b
}

func parseMemory(b []byte) (m Memory) {
	_ = m.UnmarshalBinary(b[1:memorySize])
	m.Keyed, m.Length = b[0] == 1, min(m.Length, math.MaxInt)
	return m
}

// Call is what a Call message has before its method and body. Zero fields are left out.
type Call struct {
	Timeout        time.Duration
	Buffer, Source Memory
	Trace          trace.SpanContext
	Baggage        string
	// The Size of Metadata has been checked.
	Metadata Metadata
	Stream   bool
}

// Append appends all of the message but its body. The method has 1 to MaxMethod bytes.
func (c *Call) Append(b []byte, method string) (head []byte, flags uint8) {
	if c.Timeout > 0 {
		flags |= hasTimeout
		b = binary.BigEndian.AppendUint64(b, uint64(c.Timeout))
	}
	if c.Buffer.Length > 0 || c.Source.Length > 0 {
		flags |= hasMemory
		b = c.Source.append(c.Buffer.append(b))
	}
	if c.Trace.IsValid() {
		flags |= hasTrace
		b = appendTrace(b, c.Trace)
	}
	if c.Baggage != "" && len(c.Baggage) <= MaxBaggage {
		flags |= hasBaggage
		b = appendString(b, c.Baggage)
	}
	if len(c.Metadata) > 0 {
		flags |= hasMetadata
		b = c.Metadata.Append(b)
	}
	if c.Stream {
		flags |= IsStream
	}
	return append(append(b, byte(len(method))), method...), flags
}

func appendTrace(b []byte, span trace.SpanContext) []byte {
	traceID, spanID, state := span.TraceID(), span.SpanID(), span.TraceState().String()
	if len(state) > MaxTraceState {
		state = ""
	}
	b = append(b, traceID[:]...)
	b = append(b, spanID[:]...)
	return appendString(append(b, byte(span.TraceFlags())), state)
}

// SetTimeout replaces the timeout of a head that has one.
func SetTimeout(head []byte, timeout time.Duration) {
	binary.BigEndian.PutUint64(head, uint64(max(1, timeout)))
}

// SetMemory replaces the buffer and the source of a head that has either.
func SetMemory(head []byte, flags uint8, buffer, source Memory) {
	at := 0
	if flags&hasTimeout != 0 {
		at = timeoutSize
	}
	source.append(buffer.append(head[:at]))
}

// Parse reads a Call message into a zero c.
func (c *Call) Parse(flags uint8, b []byte) (method, body []byte, err error) {
	if flags&^allFlags != 0 {
		return nil, nil, fmt.Errorf("a call has unknown flags %#x", flags)
	}
	c.Stream = flags&IsStream != 0
	if flags&^IsStream != 0 {
		b, err = c.parseFields(flags, b)
		if err != nil {
			return nil, nil, err
		}
	}
	if len(b) == 0 || len(b) <= int(b[0]) {
		return nil, nil, errShort
	}
	end := 1 + int(b[0])
	if end == 1 {
		return nil, nil, errors.New("a call names no method")
	}
	return b[1:end], b[end:], nil
}

func (c *Call) parseFields(flags uint8, b []byte) (rest []byte, err error) {
	if flags&hasTimeout != 0 {
		if len(b) < timeoutSize {
			return nil, errShort
		}
		c.Timeout, b = time.Duration(binary.BigEndian.Uint64(b)), b[timeoutSize:]
		if c.Timeout <= 0 {
			return nil, errors.New("a call's timeout is not positive")
		}
	}
	if flags&hasMemory != 0 {
		if len(b) < 2*memorySize {
			return nil, errShort
		}
		c.Buffer, c.Source, b = parseMemory(b), parseMemory(b[memorySize:]), b[2*memorySize:]
	}
	if flags&hasTrace != 0 {
		c.Trace, b, err = parseTrace(b)
		if err != nil {
			return nil, err
		}
	}
	if flags&hasBaggage != 0 {
		baggage, after, ok := cut(b)
		if !ok {
			return nil, errShort
		}
		b = after
		if len(baggage) <= MaxBaggage {
			c.Baggage = string(baggage)
		}
	}
	if flags&hasMetadata != 0 {
		c.Metadata, b, err = ParseMetadata(b)
	}
	return b, err
}

func parseTrace(b []byte) (span trace.SpanContext, rest []byte, err error) {
	state, rest, ok := cut(b[min(len(b), traceSize):])
	if !ok {
		return span, nil, errShort
	}
	cfg := trace.SpanContextConfig{TraceID: trace.TraceID(b), SpanID: trace.SpanID(b[16:]), TraceFlags: trace.TraceFlags(b[24]), Remote: true}
	if len(state) > 0 && len(state) <= MaxTraceState {
		// As in W3C Trace Context, a state that makes no sense is dropped.
		cfg.TraceState, _ = trace.ParseTraceState(string(state))
	}
	return trace.NewSpanContext(cfg), rest, nil
}
