package main

import (
	"errors"
	"flag"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

// The default groups are of local scope. They are joined only on the interface of
// the node's address, so those of a node on loopback stay on its machine.
var (
	defaultGroup4 = netip.MustParseAddr("239.255.74.71")
	defaultGroup6 = netip.MustParseAddr("ff12::7471")
)

// settings describe a node.
type settings struct {
	name, addr string
	// group is the zero Addr for the default.
	group             netip.Addr
	interval, timeout time.Duration
}

// parse adds the flags of a node to the others, and parses them all.
func (s *settings) parse(flags *flag.FlagSet, args []string) error {
	flags.StringVar(&s.name, "name", "node", "the `NAME` that other nodes print for this one")
	flags.StringVar(&s.addr, "addr", "127.0.0.1:0", "listen on `HOST:PORT`, which names one device; port 0 means a free one")
	flags.Func("group", "meet in the multicast group at this `ADDRESS` (default "+defaultGroup4.String()+" or "+defaultGroup6.String()+")", s.setGroup)
	flags.DurationVar(&s.interval, "interval", time.Second, "send a hello and an update every `DURATION`")
	flags.DurationVar(&s.timeout, "timeout", 5*time.Second, "give up on a node that is silent for this `DURATION`")
	err := cmdline.Parse(flags, args)
	if err != nil {
		return err
	}
	s.name = strings.TrimSpace(s.name)
	switch {
	case !validName(s.name):
		return cmdline.Usagef("-name is %q; use 1 to %d bytes of printable text", s.name, maxName)
	case s.timeout < 300*time.Millisecond || s.timeout > time.Hour:
		return cmdline.Usagef("-timeout is %v; use 300ms to 1h", s.timeout)
	case s.interval < time.Millisecond || s.interval > s.timeout/3:
		return cmdline.Usagef("-interval is %v; use 1ms to a third of -timeout, which is %v", s.interval, s.timeout)
	}
	return nil
}

func (s *settings) setGroup(text string) (err error) {
	s.group, err = netip.ParseAddr(strings.Trim(strings.TrimSpace(text), "[]"))
	if err != nil || !s.group.IsMulticast() {
		return errors.New("want a multicast address without a port, such as " + defaultGroup4.String())
	}
	return nil
}

func (s settings) groupFor(local netip.Addr) netip.Addr {
	switch {
	case s.group.IsValid():
		return s.group
	case local.Is4():
		return defaultGroup4
	}
	return defaultGroup6
}
