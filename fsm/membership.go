package fsm

// The states of a multicast membership, beside Idle, Suspended, Backoff and Closed.
//
//	join:    Idle → Joining → Joined → Closed
//	error:   Joining or Joined → Backoff → Joining
//	device:  any → Suspended → Joining
const (
	Joining State = "Joining"
	Joined  State = "Joined"
)

// The events of a membership, beside Suspend, Fail and Timeout.
const (
	Join    Event = "Join"    // an attempt begins
	Attach  Event = "Attach"  // the QP is in the group
	Leave   Event = "Leave"   // the application leaves, or the endpoint closes
	Abandon Event = "Abandon" // the first attempt failed, or the retries ran out
)

// Membership returns the table that keeps a datagram endpoint in one group.
func Membership() *Table { return &membership }

var membership = Table{[]row{
	{Idle,
		[]move{to(Joining, Join), to(Closed, Abandon)},
		[]Event{Attach, Fail, Timeout, Suspend, Leave}},
	{Joining,
		[]move{to(Joined, Attach), to(Backoff, Fail, Timeout), to(Suspended, Suspend), to(Closed, Leave, Abandon)},
		[]Event{Join}},
	{Joined,
		[]move{to(Backoff, Fail), to(Suspended, Suspend), to(Closed, Leave)},
		[]Event{Join, Attach, Timeout, Abandon}},
	{Backoff,
		[]move{to(Joining, Join), to(Suspended, Suspend), to(Closed, Leave, Abandon)},
		[]Event{Attach, Fail, Timeout}},
	{Suspended,
		[]move{to(Joining, Join), to(Closed, Leave)},
		[]Event{Attach, Fail, Timeout, Suspend, Abandon}},
	{Closed,
		nil,
		[]Event{Join, Attach, Fail, Timeout, Suspend, Leave, Abandon}},
}}
