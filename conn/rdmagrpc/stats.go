package rdmagrpc

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/stats"

	"github.com/rdmareactor/rdmareactor/conn"
)

// statsHandlers tells each of the application's handlers in turn.
type statsHandlers []stats.Handler

func (all statsHandlers) tag(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	for _, h := range all {
		ctx = h.TagRPC(ctx, info)
	}
	return ctx
}

func (all statsHandlers) handle(ctx context.Context, event stats.RPCStats) {
	for _, h := range all {
		h.HandleRPC(ctx, event)
	}
}

// messageHeader is what gRPC adds to a message's length on the wire.
const messageHeader = 5

// sizes are those of a message before and after compression.
type sizes struct{ plain, compressed int }

func (all statsHandlers) sent(ctx context.Context, client bool, message any, size sizes, at time.Time) {
	if len(all) > 0 {
		all.handle(ctx, &stats.OutPayload{
			Client: client, Payload: message, SentTime: at,
			Length: size.plain, CompressedLength: size.compressed, WireLength: size.compressed + messageHeader,
		})
	}
}

func (all statsHandlers) received(ctx context.Context, client bool, message any, size sizes) {
	if len(all) > 0 {
		all.handle(ctx, &stats.InPayload{
			Client: client, Payload: message, RecvTime: time.Now(),
			Length: size.plain, CompressedLength: size.compressed, WireLength: size.compressed + messageHeader,
		})
	}
}

// connStats tells the handlers of the connections of a server or a client.
type connStats struct {
	handlers statsHandlers
	client   bool
	// tagged maps each open *conn.Conn to its context.
	tagged sync.Map
}

func (s *connStats) begin(ctx context.Context, c *conn.Conn) context.Context {
	if len(s.handlers) == 0 {
		return ctx
	}
	p := peerOf(c)
	for _, h := range s.handlers {
		ctx = h.TagConn(ctx, &stats.ConnTagInfo{RemoteAddr: p.Addr, LocalAddr: p.LocalAddr})
	}
	s.tagged.Store(c, ctx)
	for _, h := range s.handlers {
		h.HandleConn(ctx, &stats.ConnBegin{Client: s.client})
	}
	return ctx
}

// watch adds to the callbacks of a config. A server calls begin itself.
func (s *connStats) watch(cfg *conn.Config) {
	if len(s.handlers) == 0 {
		return
	}
	onOpen, onClose := cfg.OnOpen, cfg.OnClose
	if s.client {
		cfg.OnOpen = func(c *conn.Conn) {
			s.begin(context.Background(), c)
			if onOpen != nil {
				onOpen(c)
			}
		}
	}
	cfg.OnClose = func(c *conn.Conn, err error) {
		ctx, begun := s.tagged.LoadAndDelete(c)
		for i := 0; begun && i < len(s.handlers); i++ {
			s.handlers[i].HandleConn(ctx.(context.Context), &stats.ConnEnd{Client: s.client})
		}
		if onClose != nil {
			onClose(c, err)
		}
	}
}

// now reads the clock only if somebody is to be told.
func (all statsHandlers) now() time.Time {
	if len(all) == 0 {
		return time.Time{}
	}
	return time.Now()
}
