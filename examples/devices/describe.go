package main

import (
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/rdmareactor/rdmareactor/verbs"
)

func describe(w io.Writer, d verbs.DeviceInfo) {
	line := func(label, format string, args ...any) {
		fmt.Fprintf(w, "    %-12s %s\n", label, fmt.Sprintf(format, args...))
	}
	fmt.Fprintf(w, "  %s (%s)\n", d.Name, d.Transport)
	for _, p := range d.Ports {
		state := "down"
		if p.Active {
			state = "active"
		}
		if p.Interface != "" {
			state += ", interface " + p.Interface
		}
		line(fmt.Sprint("port ", p.Number), "%s, MTU %d", state, p.MTU)
		for _, addr := range p.Addrs {
			line("", "%v", addr)
		}
	}
	l := d.Limits
	line("queues", "%d QPs of depth %d, CQ depth %d, SRQ depth %d", l.QPs, l.QueueDepth, l.CQDepth, l.SRQDepth)
	line("requests", "%d bytes in %d segments (%d for a Read)", l.MessageSize, l.Segments, l.ReadSegments)
	line("Reads", "%d out, %d in", l.InitiatorDepth, l.ResponderResources)
	line("private data", "%d bytes to connect, %d to accept, %d to reject", l.ConnectData, l.AcceptData, l.RejectData)
	line("vectors", "%d", l.CompletionVectors)
	has, lacks := capabilities(d.Capabilities)
	if len(has) > 0 {
		line("has", "%s", strings.Join(has, ", "))
	}
	if len(lacks) > 0 {
		line("lacks", "%s", strings.Join(lacks, ", "))
	}
	fmt.Fprintln(w)
}

func capabilities(c verbs.Capabilities) (has, lacks []string) {
	for _, f := range []struct {
		name    string
		present bool
	}{
		{"SRQ", c.SRQ},
		{"windows", c.Windows},
		{"Send with Invalidate", c.SendInvalidate},
		{"immediate data", c.Immediate},
		{"atomics", c.Atomics},
		{"solicited arming", c.SolicitedArming},
		{"CQ resize", c.CQResize},
		{"CQ moderation", c.CQModeration},
		{"datagrams", c.Datagrams},
		{"multicast", c.Multicast},
		{"RNR retry", c.RNRRetry},
	} {
		if f.present {
			has = append(has, f.name)
		} else {
			lacks = append(lacks, f.name)
		}
	}
	return has, lacks
}

const unlimited = math.MaxUint64

func sizeText(bytes uint64) string {
	switch {
	case bytes == unlimited:
		return "unlimited"
	case bytes >= 1<<20 && bytes%(1<<20) == 0:
		return fmt.Sprint(bytes>>20, " MiB")
	}
	return fmt.Sprint(bytes>>10, " KiB")
}
