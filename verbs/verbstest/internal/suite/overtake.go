package suite

import "github.com/rdmareactor/rdmareactor/verbs"

var overtakeCases = []Case{
	{"CreateQP", closeOvertakesCreateQP},
	{"Listen", closeOvertakesListen},
}

// closeBehind closes the ID right behind a call that may be unfinished.
func (e *endpoint) closeBehind(what string, call func(result func(error))) {
	n := e.n
	var closing, closed, kept bool
	e.closed = true
	n.do(func() {
		call(func(err error) { kept = !closing || err != nil && !closed })
		closing = true
		e.beginClose(func(error) { closed = true })
	})
	n.await("the callback of ID.Close", func() bool { return closed })
	e.w.require(read(n, func() bool { return kept }), "an unfinished %s must report an error before the callback of Close", what)
}

func closeOvertakesCreateQP(w *world) {
	e := w.client.newID(verbs.Reliable).resolve(w.listen().path().Local)
	cfg := e.config(shape{})
	e.closeBehind("CreateQP", func(done func(error)) {
		e.id.CreateQP(w.client.pd, cfg, func(_ verbs.QP, err error) { done(err) })
	})
	// No QP may be left that uses them.
	e.sends.close()
	e.receives.close()
}

func closeOvertakesListen(w *world) {
	e := w.server.newID(verbs.Reliable).bind(w.anyPort())
	addr := e.path().Local
	e.closeBehind("Listen", func(done func(error)) { e.id.Listen(32, done) })
	// The port must be free again.
	w.server.newID(verbs.Reliable).bind(addr).listen()
}
