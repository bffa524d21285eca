package fsm

// The states of a connection.
//
//	dial:    Idle → ResolvingAddr → ResolvingRoute → Connecting → Established
//	accept:  Idle → Requested → Accepting → Established
//	secure:  Connecting or Accepting → Securing → Established, with TLS or on a resumable dial
//	break:   Established or Draining → Suspended → Established
//	close:   Established → Draining → Disconnecting → Flushing → Closed
//	failure: any → Flushing → Closed, or → Backoff → ResolvingAddr
const (
	Idle           State = "Idle"
	ResolvingAddr  State = "ResolvingAddr"
	ResolvingRoute State = "ResolvingRoute"
	Connecting     State = "Connecting"
	Requested      State = "Requested"
	Accepting      State = "Accepting"
	Securing       State = "Securing"
	Established    State = "Established"
	Suspended      State = "Suspended"
	Draining       State = "Draining"
	Disconnecting  State = "Disconnecting"
	Flushing       State = "Flushing"
	Backoff        State = "Backoff"
	Closed         State = "Closed"
)

// The events of a connection.
const (
	Dial          Event = "Dial"          // an attempt begins
	Wait          Event = "Wait"          // the next attempt must wait
	Request       Event = "Request"       // a peer asks to connect
	AddrResolved  Event = "AddrResolved"  // the device is known
	RouteResolved Event = "RouteResolved" // the path is known
	Accept        Event = "Accept"        // the listener says yes
	Reject        Event = "Reject"        // the listener says no
	Secure        Event = "Secure"        // the TLS handshake begins, or the wait for a resumable listener
	Establish     Event = "Establish"     // the handshake is complete
	HandOver      Event = "HandOver"      // the link goes to the connection that it resumes
	Suspend       Event = "Suspend"       // the queue pair is lost, and another is awaited
	Resume        Event = "Resume"        // messages flow again
	Close         Event = "Close"         // our direction ends
	Drain         Event = "Drain"         // both directions are acknowledged
	Disconnect    Event = "Disconnect"    // the transport has disconnected
	Fail          Event = "Fail"          // something went wrong
	Timeout       Event = "Timeout"       // a deadline passed
	Cancel        Event = "Cancel"        // the application gave up
	Release       Event = "Release"       // every resource has returned
)

// Connection returns the table that drives both ends of a connection.
func Connection() *Table { return &connection }

var connection = Table{[]row{
	{Idle,
		[]move{to(ResolvingAddr, Dial), to(Backoff, Wait), to(Requested, Request)},
		[]Event{AddrResolved, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Suspend, Resume, Close, Drain, Disconnect, Fail, Timeout, Cancel, Release}},
	{ResolvingAddr,
		[]move{to(ResolvingRoute, AddrResolved), to(Flushing, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Suspend, Resume, Close, Drain, Disconnect, Release}},
	{ResolvingRoute,
		[]move{to(Connecting, RouteResolved), to(Flushing, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, Accept, Reject, Secure, Establish, HandOver, Suspend, Resume, Close, Drain, Disconnect, Release}},
	{Connecting,
		[]move{to(Established, Establish), to(Securing, Secure), to(Closed, HandOver), to(Flushing, Reject, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Accept, Suspend, Resume, Close, Drain, Disconnect, Release}},
	{Requested,
		[]move{to(Accepting, Accept), to(Flushing, Reject, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Secure, Establish, HandOver, Suspend, Resume, Close, Drain, Disconnect, Release}},
	{Accepting,
		[]move{to(Established, Establish), to(Securing, Secure), to(Closed, HandOver), to(Flushing, Reject, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Accept, Suspend, Resume, Close, Drain, Disconnect, Release}},
	{Securing,
		[]move{to(Established, Establish), to(Flushing, Disconnect, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Accept, Reject, Secure, HandOver, Suspend, Resume, Close, Drain, Release}},
	{Established,
		[]move{to(Draining, Close), to(Suspended, Suspend), to(Flushing, Disconnect, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Resume, Drain, Release}},
	{Suspended,
		[]move{to(Established, Resume), to(Flushing, Disconnect, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Suspend, Close, Drain, Release}},
	{Draining,
		[]move{to(Disconnecting, Drain), to(Suspended, Suspend), to(Flushing, Disconnect, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Resume, Close, Release}},
	{Disconnecting,
		[]move{to(Flushing, Disconnect, Fail, Timeout, Cancel)},
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Suspend, Resume, Close, Drain, Release}},
	{Flushing,
		[]move{to(Closed, Release), to(Backoff, Wait)},
		[]Event{Dial, Request, AddrResolved, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Suspend, Resume, Close, Drain, Disconnect, Fail, Timeout, Cancel}},
	{Backoff,
		[]move{to(ResolvingAddr, Dial), to(Flushing, Fail, Cancel)},
		[]Event{Wait, Request, AddrResolved, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Suspend, Resume, Close, Drain, Disconnect, Timeout, Release}},
	{Closed,
		nil,
		[]Event{Dial, Wait, Request, AddrResolved, RouteResolved, Accept, Reject, Secure, Establish, HandOver, Suspend, Resume, Close, Drain, Disconnect, Fail, Timeout, Cancel, Release}},
}}
