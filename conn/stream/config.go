package stream

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Bounds of the buffers.
const (
	minBuffer = 1 << 10
	maxBuffer = 64 << 20
)

const (
	// defaultMaxWindow is as many receive buffers of the default size as hold the largest room.
	defaultMaxWindow = maxBuffer / (4 << 10)
	// defaultReadBuffer is the room that a reader which does not keep up comes to give.
	defaultReadBuffer = 8 << 20
)

// Config describes a stream, or all those of a listener. The zero value is a
// good default.
type Config struct {
	// ReadBuffer is the most unread bytes that a stream holds, from 1 KiB to 64 MiB.
	// The peer has room for 128 KiB at first, and for more as it needs it. Zero means 8 MiB,
	// and up to 64 MiB where the reader keeps up and the link holds that much.
	ReadBuffer int
	// ReactorBuffer limits the room that all streams of a reactor give beyond their
	// first 128 KiB, from 1 KiB up. Zero means 256 MiB.
	ReactorBuffer int
	// WriteBuffer is the number of unsent bytes at which Write waits, from 1 KiB
	// to 64 MiB. Zero means 1 MiB.
	WriteBuffer int
	// AcceptQueue is the number of streams waiting for Accept at which a listener
	// refuses newcomers, up to 1,048,576. Zero means 1024.
	AcceptQueue int
	// PlainTCP has a listener take the clients that know only TCP too, on the same port.
	// Accept returns them as conn.PlainConfig describes, and Conn's limits and TLS apply.
	PlainTCP bool
	// SilentAfter is for PlainTCP with a protocol in which the server speaks first. A client
	// that sends nothing is accepted after this long, from 1 ms to 5 s. Zero means never.
	SilentAfter time.Duration
	// Conn tunes the connection underneath: its timeouts, source address, a
	// listener's limits and so on. The stream needs PrivateData, Raw, Plain,
	// MaxMessageSize, MaxBacklog, Reconnect and the callbacks other than OnResume for
	// itself, so they must be unset. A dial always has NoRetry. MaxWindow is 16,384
	// by default, and nothing is lent unless ReadThreshold is set.
	Conn conn.Config

	// mostRoom is ReadBuffer for a reader that keeps up.
	mostRoom int
	// greetingEnd follows a dialler's greeting.
	greetingEnd string
}

// resolve checks a config, fills in its defaults and prepares Conn for all but
// OnOpen and OnRequest.
func (cfg Config) resolve() (Config, error) {
	var errs []error
	count := func(name string, value *int, byDefault, least, most int) {
		*value = cmp.Or(*value, byDefault)
		if *value < least || *value > most {
			errs = append(errs, fmt.Errorf("%s is %d; use %d to %d, or 0 for the default", name, *value, least, most))
		}
	}
	cfg.mostRoom = cmp.Or(cfg.ReadBuffer, maxBuffer)
	count("ReadBuffer", &cfg.ReadBuffer, defaultReadBuffer, minBuffer, maxBuffer)
	count("ReactorBuffer", &cfg.ReactorBuffer, 256<<20, minBuffer, math.MaxInt)
	count("WriteBuffer", &cfg.WriteBuffer, 1<<20, minBuffer, maxBuffer)
	count("AcceptQueue", &cfg.AcceptQueue, 1024, 1, 1<<20)

	unset := func(name string, set bool) {
		if set {
			errs = append(errs, fmt.Errorf("a stream cannot have Conn.%s; leave it unset", name))
		}
	}
	c := &cfg.Conn
	unset("OnOpen", c.OnOpen != nil)
	unset("OnMessage", c.OnMessage != nil)
	unset("OnWritable", c.OnWritable != nil)
	unset("OnPeerClose", c.OnPeerClose != nil)
	unset("OnPeerDrain", c.OnPeerDrain != nil)
	unset("OnClose", c.OnClose != nil)
	unset("OnDialError", c.OnDialError != nil)
	unset("OnRequest", c.OnRequest != nil)
	unset("PrivateData", len(c.PrivateData) > 0)
	unset("Plain", c.Plain != nil)
	unset("Raw", c.Raw != nil)
	unset("MaxMessageSize", c.MaxMessageSize != 0)
	unset("MaxBacklog", c.MaxBacklog != 0)
	unset("Reconnect", c.Reconnect)
	if cfg.SilentAfter != 0 && !cfg.PlainTCP {
		errs = append(errs, errors.New("SilentAfter needs PlainTCP"))
	}

	c.PrivateData, c.MaxMessageSize = append(greeting(cfg.firstRoom()), cfg.greetingEnd...), maxMessage
	// An accepted connection stops delivering at MaxBacklog, but the directions of a stream
	// are independent. So Write keeps a lower limit, and the rest is for control messages.
	c.MaxBacklog = 4*cfg.WriteBuffer + 1<<20
	// Lending costs each piece round trips, and saves nothing, since Write and Read copy anyway.
	c.MaxWindow, c.ReadThreshold = cmp.Or(c.MaxWindow, defaultMaxWindow), cmp.Or(c.ReadThreshold, -1)
	// The peer asks by controlStop, and the program decides when to close.
	c.OnPeerDrain = func(*conn.Conn) {}
	c.OnMessage = func(c *conn.Conn, m conn.Message) { streamOf(c).received(m.Bytes()) }
	c.OnPeerClose = func(c *conn.Conn) { streamOf(c).peerClosed() }
	c.OnClose = func(c *conn.Conn, err error) { streamOf(c).ended(err) }
	return cfg, errors.Join(errs...)
}

func (cfg Config) firstRoom() int { return min(firstWindow, cfg.ReadBuffer) }
