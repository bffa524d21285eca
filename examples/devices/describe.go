package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/hostcheck"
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
	if d.Capabilities.ReadNeedsRemoteWrite {
		line("", hostcheck.SinkNeedsRemoteWrite)
	}
	line("private data", "%d bytes to connect, %d to accept, %d to reject", l.ConnectData, l.AcceptData, l.RejectData)
	line("vectors", "%d", l.CompletionVectors)
	if l.WindowSize > 0 {
		line("windows", "up to %d bytes each", l.WindowSize)
	}
	has, lacks := hostcheck.Capabilities(d.Capabilities)
	if len(has) > 0 {
		line("has", "%s", strings.Join(has, ", "))
	}
	if len(lacks) > 0 {
		line("lacks", "%s", strings.Join(lacks, ", "))
	}
	fmt.Fprintln(w)
}
