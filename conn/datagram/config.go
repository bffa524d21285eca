package datagram

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// Limits of an endpoint that Config does not set.
const (
	maxGroups   = 256
	maxResolves = 256
	// sendDepth is how many datagrams the device has at a time.
	sendDepth  = 128
	inlineSize = 128
	// requestBacklog is how many peers' calls of Resolve may wait for the loop.
	requestBacklog = 1024
)

// Config describes an endpoint. The zero value of every field is a good default,
// and any callback may be nil.
type Config struct {
	// OnMessage is called for each datagram, sent to the endpoint or to one of
	// its groups.
	OnMessage func(*Endpoint, Message)
	// OnWritable is called when a backlog that was full has room again, and when
	// a lost device is back. OnMembership tells when a group is.
	OnWritable func(*Endpoint)
	// OnMembership is called each time that a membership changes its state.
	OnMembership func(*Endpoint, Membership)
	// OnClose is called once, last, when the device has let go of everything.
	// The error is that of [Endpoint.Err].
	OnClose func(*Endpoint, error)

	// ReceiveDepth is the number of receives, up to 4096. A datagram that finds
	// none is dropped. Zero means 256.
	ReceiveDepth int
	// MaxBacklog is the number of unsent datagrams at which Send refuses more, up
	// to 65536. Zero means 1024.
	MaxBacklog int
	// MaxHandles is the number of destinations, up to 65536, whose address
	// handles are kept. The least recently used is closed first.
	// Zero means 1024.
	MaxHandles int

	// Timeout bounds each of opening, resolving a peer, an attempt to join, and
	// sending the backlog after Close. Zero means 10 s.
	Timeout time.Duration
	// Backoff returns the delays between attempts to get back a group or the
	// device. At backoff.Stop the membership or the endpoint ends. Nil means
	// doubling from 100 ms to 5 s, with jitter and without end.
	Backoff func() backoff.BackOff
	// Resolver looks up host names. Nil means net.DefaultResolver.
	Resolver *net.Resolver
	// TypeOfService is the IP TOS or traffic-class byte. Zero means the reactor's.
	TypeOfService uint8
}

// resolve checks a config and fills in its defaults.
func (c Config) resolve() (Config, error) {
	var errs []error
	count := func(name string, value *int, byDefault, most int) {
		if *value < 0 || *value > most {
			errs = append(errs, fmt.Errorf("%s is %d; use 1 to %d, or 0 for the default", name, *value, most))
		}
		*value = cmp.Or(*value, byDefault)
	}
	count("ReceiveDepth", &c.ReceiveDepth, 256, 4096)
	count("MaxBacklog", &c.MaxBacklog, 1024, 1<<16)
	count("MaxHandles", &c.MaxHandles, 1024, 1<<16)
	if c.Timeout < 0 {
		errs = append(errs, fmt.Errorf("config's Timeout is %v; use a positive time, or 0 for the default", c.Timeout))
	}
	c.Timeout = cmp.Or(c.Timeout, 10*time.Second)
	return c, errors.Join(errs...)
}
