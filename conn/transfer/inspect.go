package transfer

import "github.com/rdmareactor/rdmareactor/conn/internal/status"

// inspector shows a client to the status page, without adding to its methods.
type inspector struct{ client *Client }

// Transfers implements status.TransferClient.
func (i inspector) Transfers() []status.Transfer {
	c := i.client
	c.mu.Lock()
	defer c.mu.Unlock()
	up := 0
	for range c.liveConnections {
		up++
	}
	all := make([]status.Transfer, 0, len(c.transfers))
	for t := range c.transfers {
		all = append(all, status.Transfer{
			Operation: operationName(t.write).Value.AsString(), Region: t.remote.name, Server: c.serverAddr,
			State: t.state(), Started: t.started, Landed: t.moved.Load(), Total: t.total,
			Links: len(c.links), LinksUp: up, Err: t.err,
		})
	}
	return all
}

func (t *Transfer) state() string {
	switch {
	case t.err != nil:
		return "failing"
	case t.inFlight > 0:
		return "moving"
	case !t.hasLink():
		return "no link"
	case t.moved.Load() == t.total:
		return "notifying"
	}
	return "queued"
}
