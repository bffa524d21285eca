package pairing

import (
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// ticket is a request on its way to another loop.
type ticket struct {
	// Ticket is its socket's.
	verbs.Ticket
	arrival
}

// newRequest leaves the channel to its caller if it fails.
func (s *Stack) newRequest(a arrival, c *channel) (*id, error) {
	i := &id{stack: s, channel: c, stage: requested, arrival: a}
	return i, i.takePort()
}

func (i *id) Detach() (verbs.Ticket, error) {
	err := i.expect("Detach", requested)
	if err != nil {
		return nil, err
	}
	t := &ticket{i.channel.socket.Detach(), i.arrival}
	i.channel.socket = nil
	i.stack.undestroyed++
	i.Close(i.stack.destroyed)
	return t, nil
}

// Adopt implements verbs.Stack.
func (s *Stack) Adopt(from verbs.Ticket) (verbs.ID, error) {
	t, ok := from.(*ticket)
	if !ok {
		from.Discard()
		return nil, fmt.Errorf("the ticket is not that of a paired request: %w", syscall.EINVAL)
	}
	c := new(channel)
	var err error
	c.socket, err = s.sockets.AdoptSocket(t.Ticket, c)
	if err != nil {
		return nil, err
	}
	i, err := s.newRequest(t.arrival, c)
	if err != nil {
		c.close()
		return nil, err
	}
	return i, nil
}
