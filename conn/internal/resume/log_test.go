package resume

import (
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// Peers that never acknowledge get a bounded share each, and a bounded sum.
func TestReplayLogsAreBounded(t *testing.T) {
	const frameBody, connections = 16 << 10, 8
	const frame = frameBody + frameCharge
	cfg := Config{Shared: new(Shared), Buffers: new(bulk.Cache), FrameBody: frameBody, Limit: 256 << 20, Now: time.Now}
	cfg.Buffers.OnFirstIdle = func() {}
	var paths []*Path
	for range connections {
		p := New(cfg)
		for !p.log.full() {
			p.log.commit(wire.More, p.log.reserve(frameBody)[:frameBody])
		}
		if p.log.size > maxLog+frame || p.log.frames.Len() < minKept {
			t.Errorf("a log has %d frames of %d bytes in all", p.log.frames.Len(), p.log.size)
		}
		paths = append(paths, p)
	}
	if cfg.Shared.logged > maxLogs+connections*minKept*frame {
		t.Errorf("the logs have %d bytes", cfg.Shared.logged)
	}
	for _, p := range paths {
		p.Close()
	}
	if cfg.Shared.logged != 0 {
		t.Errorf("%d bytes are still counted", cfg.Shared.logged)
	}
}
