package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/sysfs"
)

// counters are those of one port, by the kernel's names.
type counters map[string]uint64

func countersOf(device string, port int) counters {
	return sysfs.System.Device(device).Port(port).Counters()
}

// troubleAdvice has no entry for what the checks cause on purpose.
var troubleAdvice = map[sysfs.Trouble]string{
	sysfs.LinkErrors:   "reseat or replace the cable and its modules, and look at the same counters on the switch",
	sysfs.Drops:        "check that the MTU, the VLAN and the partition match along the path, and that the switch is not holding the port back",
	sysfs.OutOfOrder:   "the network drops packets; on RoCE, give both ends the -traffic-class that the switches keep lossless, or turn on PFC or ECN",
	sysfs.Timeouts:     "packets or their acknowledgements were lost or late; on RoCE, check -traffic-class and the switches' drop counters",
	sysfs.RetriesSpent: "a path was gone for seconds; check the links, the firewalls (RoCE uses UDP port 4791) and the switches' MTU",
	sysfs.NoReceive:    "this library posts a receive before it allows a message, so look for another RDMA program on that port",
	sysfs.Congestion:   "the senders were told to slow down, which loses nothing; if the bandwidth is low, look for other traffic on the path",
}

// watchCounters reads both ports' counters, and returns the function that reports their rise.
func (c *client) watchCounters(ctx context.Context) (report func()) {
	here, there := countersOf(c.local.Device, c.local.Port), c.serverCounters(ctx)
	local, remote := c.local, c.remote
	return func() {
		c.report.add(sectionPath, explainCounters(local.String()+" here", here, countersOf(local.Device, local.Port))...)
		c.report.add(sectionPath, explainCounters(remote.String()+" on the server", there, c.serverCounters(ctx))...)
	}
}

// serverCounters returns none if the server cannot tell, or is this process.
func (c *client) serverCounters(ctx context.Context) counters {
	if c.control == nil || c.form == formBoth || c.embedded() {
		return nil
	}
	a, _ := c.control.call(ctx, request{Op: opCounters})
	return a.Counters
}

// explainCounters gives a row for each kind of trouble that has risen.
func explainCounters(port string, before, after counters) (rows []row) {
	if len(before) == 0 || len(after) == 0 {
		return nil
	}
	risen := map[sysfs.Trouble][]string{}
	for _, name := range slices.Sorted(maps.Keys(after)) {
		trouble := sysfs.TroubleOf(name)
		was, known := before[name]
		if trouble != "" && known && after[name] > was {
			risen[trouble] = append(risen[trouble], fmt.Sprintf("%s +%d", name, after[name]-was))
		}
	}
	for _, trouble := range slices.Sorted(maps.Keys(risen)) {
		x := row{Name: "counters", Status: statusWarn, Advice: troubleAdvice[trouble]}
		x.Detail = fmt.Sprintf("%s counted %s: %s", port, trouble, strings.Join(risen[trouble], ", "))
		if x.Advice == "" {
			x.Status, x.Detail = statusOK, x.Detail+"; the check of windows causes some on purpose"
		}
		rows = append(rows, x)
	}
	if len(rows) == 0 {
		return []row{{Name: "counters", Status: statusOK, Detail: port + " counted no errors"}}
	}
	return rows
}
