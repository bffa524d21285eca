package endpoint

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// maxSlices bounds an operation's list.
const maxSlices = 1024

// ErrNoProof refuses to wait for a Write whose arrival nothing could show.
var ErrNoProof = fmt.Errorf("only a Read could prove that a Write has arrived, and this connection negotiated none; "+
	"set ReadDepth at both ends, or use Post: %w", errors.ErrUnsupported)

// Limits say what an open connection can send. They never change, so any
// goroutine may use them.
type Limits struct {
	Device *verbs.DeviceInfo
	Raw    bool
	// MaxMessage is the largest message, and FrameBody the largest body of a frame.
	// A raw connection has no frames.
	MaxMessage, FrameBody int
	// Segments is the length of the longest list that one request takes.
	Segments  int
	ReadDepth int
	// AnswersUpdates means that both ends acknowledge each Update at once.
	AnswersUpdates bool
	// MessagesOnly, if not empty, is why nothing may reach the peer's memory or lend ours.
	MessagesOnly string
}

func (l *Limits) unsupported(what string) error {
	return fmt.Errorf("%s has no %s: %w", l.Device.Name, what, errors.ErrUnsupported)
}

// CheckSize refuses a message that is too large.
func (l *Limits) CheckSize(size int) error {
	if size <= l.MaxMessage {
		return nil
	}
	return fmt.Errorf("%w: %d bytes, and this connection takes %d; split it, or raise MaxMessageSize at both ends (to 64 MiB at most)",
		cause.ErrMessageSize, size, l.MaxMessage)
}

// Check refuses an op that would make no sense or would end the connection. Its
// Header has not been copied yet, and Size counts it.
func (l *Limits) Check(o *Op, headerSize int) error {
	if l.MessagesOnly != "" && (o.Invalidate || (o.Kind != Send && o.Kind != Flush)) {
		return fmt.Errorf("this connection carries only messages, because %s: %w", l.MessagesOnly, errors.ErrUnsupported)
	}
	caps, most := l.Device.Capabilities, l.Device.Limits
	atomic := o.Kind == FetchAdd || o.Kind == CompareSwap
	reads := atomic || o.Kind == Read
	remote := reads || o.Kind == Write
	var need verbs.Access
	if reads || (o.Kind == Lend && o.Window.Access&(verbs.RemoteWrite|verbs.RemoteAtomic) != 0) {
		need = verbs.LocalWrite
	}
	if o.Kind == Read && caps.ReadNeedsRemoteWrite {
		need |= verbs.RemoteWrite
	}
	for _, s := range o.Local {
		err := s.Check(need)
		if err != nil {
			return err
		}
	}
	size := o.Size - headerSize
	switch {
	case len(o.Local) > maxSlices:
		return cause.Invalid("%d slices; the limit is %d", len(o.Local), maxSlices)
	case o.Kind != Send && (headerSize > 0 || o.Invalidate):
		return cause.Invalid("Header and Invalidate are for OpSend")
	case atomic && !caps.Atomics:
		return l.unsupported("atomics")
	case o.HasImmediate && !caps.Immediate:
		return l.unsupported("immediate data")
	case o.Invalidate && !caps.SendInvalidate:
		return l.unsupported("Send with Invalidate")
	case o.HasImmediate && (!l.Raw || o.Invalidate || (o.Kind != Send && o.Kind != Write)):
		return cause.Invalid("immediate data is for OpSend and OpWrite on a raw connection, without Invalidate")
	case atomic && (len(o.Local) != 1 || size != 8 || (o.Remote.Addr+o.Offset)%8 != 0):
		return cause.Invalid("an atomic needs one local slice of 8 bytes and a remote address that is a multiple of 8")
	case reads && l.ReadDepth == 0:
		return cause.Invalid("this connection negotiated no Reads; set ReadDepth at both ends")
	case o.Kind == Write && o.Claim != nil && l.ReadDepth == 0 && l.proof() == byRead:
		return ErrNoProof
	case remote && (o.Offset > o.Remote.Length || uint64(size) > o.Remote.Length-o.Offset):
		return cause.Invalid("%d bytes at offset %d are outside a descriptor of %d", size, o.Offset, o.Remote.Length)
	case remote && size > most.MessageSize:
		return fmt.Errorf("%w: %d bytes, and %s moves %d at a time", cause.ErrMessageSize, size, l.Device.Name, most.MessageSize)
	case l.Raw && o.Kind == Send && headerSize > 0 && size > 0:
		return cause.Invalid("a raw message is either Header or Local")
	case l.Raw && o.Kind == Send && len(o.Local) > l.Segments:
		return cause.Invalid("%d slices; a raw message on %s gathers %d", len(o.Local), l.Device.Name, l.Segments)
	case (o.Kind == Lend || o.Kind == Describe) && size == 0:
		return cause.Invalid("the slice is empty")
	case o.Kind == Lend && !caps.Windows:
		return l.unsupported("memory windows")
	case o.Kind == Lend && most.WindowSize > 0 && size > most.WindowSize:
		return fmt.Errorf("%w: %d bytes, and a window on %s covers %d; lend the memory in parts", cause.ErrMessageSize, size, l.Device.Name, most.WindowSize)
	}
	return nil
}

// Confines reports whether a window on a slice would reach nothing but that slice.
func (l *Limits) Confines(s Slice) bool {
	return l.Device == nil || !l.Device.Capabilities.UncheckedWindowBounds || s.Length == len(s.Region.Bytes())
}
