package datagram

// stepSize is how many callbacks, datagrams or address handles an endpoint deals
// with before the loop does other work.
const stepSize = 256

// callback is a function to run or, if that is nil, a datagram to deliver from the
// receive of link that has the tag.
type callback struct {
	run     func()
	link    *link
	tag     uint32
	message Message
}

// call queues a call of the application's code. It runs from a job of its own, so
// runtime.Goexit cannot cut short the work of the endpoint or of its device.
func (e *Endpoint) call(run func()) { e.enqueue(callback{run: run}) }

func (e *Endpoint) enqueue(c callback) {
	e.callbacks.Push(c)
	e.calling.Schedule()
}

func (e *Endpoint) runCallbacks() {
	for range min(e.callbacks.Len(), stepSize) {
		c := e.callbacks.Pop()
		if c.run == nil {
			c.link.deliver(c.tag, c.message)
		} else {
			// It may wake a goroutine.
			e.host.loop.Yield()
			e.host.loop.Guard("a callback", c.run, e.callbackFailed)
		}
	}
	if e.callbacks.Len() > 0 {
		e.calling.Schedule()
	}
}

// callbackFailed ends the endpoint after a panic in the application's code.
func (e *Endpoint) callbackFailed(err error) {
	e.markClosing(err)
	e.host.loop.Post(e.stop)
}
