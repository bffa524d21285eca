package netns

import (
	"fmt"
	"os"
	"testing"
)

// SecondFarAddr is the host's address on the second of two links.
const SecondFarAddr = "192.168.78.2"

// TwoLinks is a host at the end of two veth pairs, which are numbered 0 and 1.
type TwoLinks struct{ *Host }

// NewTwoLinks takes the place of NewHost.
func NewTwoLinks(t testing.TB) *TwoLinks {
	t.Helper()
	l := &TwoLinks{NewHost(t)}
	l.Shell("ip link add name far1 type veth peer name near1 netns %d; ip address add %s/24 dev far1; ip link set far1 up", os.Getpid(), SecondFarAddr)
	l.Shell("echo reno >/proc/sys/net/ipv4/tcp_congestion_control")
	run(t, "ip address add 192.168.78.1/24 dev near1")
	run(t, "ip link set near1 up")
	return l
}

// Shell runs a script on the host, and returns its output.
func (l *TwoLinks) Shell(script string, args ...any) string {
	l.t.Helper()
	return l.Command("sh", "-ec", fmt.Sprintf(script, args...)).Start().Succeeds()
}

// Limit sets the rate at which the host sends on a link.
func (l *TwoLinks) Limit(link, megabits int) {
	l.Shell("tc qdisc replace dev far%d root tbf rate %dmbit burst 128kb limit 16mb", link, megabits)
}

// Silence drops a link's packets both ways, and neither end is told.
func (l *TwoLinks) Silence(link int) {
	l.Shell("tc qdisc replace dev far%d root pfifo limit 0", link)
	run(l.t, "tc qdisc replace dev near%d root pfifo limit 0", link)
}

// Restore undoes Silence, and sets the link's limit.
func (l *TwoLinks) Restore(link, megabits int) {
	l.Limit(link, megabits)
	run(l.t, "tc qdisc delete dev near%d root", link)
}
