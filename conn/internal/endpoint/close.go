package endpoint

import "github.com/rdmareactor/rdmareactor/conn/internal/wire"

func (e *Endpoint) peerClosed() {
	e.status.Flags |= wire.FinAck
	e.announce()
	closesItself := e.owner.PeerClosed(!e.backlog.has(Aborted))
	e.closeWhenIdle = !closesItself
}

func (e *Endpoint) closeRequested() {
	if !e.owner.PeerDraining(!e.backlog.has(Aborted) && !e.ending) {
		e.closeWhenIdle = true
	}
}

func (e *Endpoint) closeIfIdle() {
	if e.closeWhenIdle {
		e.closeUnlessBusy()
	}
}

// closeUnlessBusy waits for whatever the application may still answer. A managed peer's
// request comes behind its messages, and so only raw ones can be left.
func (e *Endpoint) closeUnlessBusy() {
	undelivered := e.raw && e.qp.raw.arrived.Len() > 0
	if !undelivered && e.retained == 0 && !e.backlog.has(Paused) {
		e.closeWhenIdle = false
		e.owner.CloseUnasked()
	}
}

// CloseLast asks the peer to end its direction, so that ours can follow once everything
// is answered. A raw peer cannot be asked, so only the application is waited for.
func (e *Endpoint) CloseLast() {
	if e.raw {
		e.closeWhenIdle = true
		e.job.Schedule()
	} else {
		e.backlog.requestClose()
	}
}

// EndedCleanly reports whether a disconnect now would lose nothing.
func (e *Endpoint) EndedCleanly() bool {
	return e.Acknowledged() && (e.raw || e.status.Flags&wire.FinAck != 0)
}

// Acknowledged reports whether our direction has ended with everything delivered.
func (e *Endpoint) Acknowledged() bool {
	if e.raw {
		return e.backlog.Empty() && e.qp.slots.Empty()
	}
	return e.finAcked
}

// Progress returns a number that changes whenever data moves, in either direction.
func (e *Endpoint) Progress() uint64 {
	c := e.counters
	sum := e.progress + c.BytesRead.Load() + c.BytesWritten.Load() + c.Atomics.Load()
	if !e.raw {
		return sum
	}
	sum += uint64(e.qp.slots.Completed())
	if e.qp.progress != nil {
		sum += e.qp.progress.BytesAcknowledged() + e.qp.progress.BytesReceived()
	}
	return sum
}

// AskForProgress has the peer report from now on how it gets on with our data. A slow
// reader frees a credit too rarely for that to show.
func (e *Endpoint) AskForProgress() {
	if !e.raw && e.status.Flags&wire.WantsProgress == 0 {
		e.status.Flags |= wire.WantsProgress
		e.announce()
	}
}

// noteIntake follows work on the peer's data.
func (e *Endpoint) noteIntake() {
	e.progress++
	if e.peerFlags&wire.WantsProgress != 0 {
		e.owesProgress = true
	}
}
