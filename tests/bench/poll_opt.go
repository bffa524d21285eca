//go:build linux && poll_opt

package main

import (
	"runtime"

	"github.com/panjf2000/gnet/v2/pkg/netpoll"
)

func poll(p *netpoll.Poller, a *netpoll.PollAttachment) error {
	defer runtime.KeepAlive(a)
	return p.Polling()
}
