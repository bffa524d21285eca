package hostcheck

import "github.com/rdmareactor/rdmareactor/verbs"

// SinkNeedsRemoteWrite describes verbs.Capabilities.ReadNeedsRemoteWrite.
const SinkNeedsRemoteWrite = "memory that a Read lands in needs RemoteWrite"

// Capabilities names what a device can do, and what it cannot.
func Capabilities(c verbs.Capabilities) (has, lacks []string) {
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
