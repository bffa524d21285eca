package endpoint

import "github.com/rdmareactor/rdmareactor/internal/fifo"

// perTurn is how many items or callbacks one connection gets through before others have
// their turn.
const perTurn = 256

// loopState is the part of a backlog that the loop alone uses, as it does the methods in
// this file. They follow what has left the backlog to its end.
type loopState struct {
	// head has left items and is not yet all posted.
	head *Op
	// freed has left the backlog but is not yet taken off its total.
	freed     int
	callbacks fifo.Queue[callback]
	// barrier is the step that a callback without done stands for.
	barrier func() (finished bool)
	// active means that messages have moved since the last tick, and wasActive
	// that there may still be memory to give back.
	active, wasActive bool
	// hadRoom means that a full backlog has had room since the application was told.
	hadRoom bool
}

type callback struct {
	done func(error)
	err  error
}

// dropItem removes the first item, and frees the chunk that the backlog has moved past.
func (b *Backlog) dropItem() {
	chunk := b.items.Front().lastOf
	b.items.Drop()
	if chunk != nil {
		b.putSpare()
		b.spare = chunk
	}
}

func (b *Backlog) putSpare() {
	if b.spare != nil {
		b.shared.buffers.Put(b.spare)
		b.spare = nil
	}
}

// settle takes what has been sent off the total.
func (b *Backlog) settle() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.settleLocked()
}

func (b *Backlog) settleLocked() {
	b.totals.Backlog, b.freed = b.totals.Backlog-b.freed, 0
	if b.full {
		b.checkRoom()
	}
}

func (b *Backlog) checkRoom() {
	if b.totals.Backlog < b.cfg.Limit {
		b.full, b.answerOwed, b.hadRoom = false, false, true
		b.Clear(full)
		b.wakeSenders()
		b.cfg.Job.Schedule()
	}
}

// takesWork reports whether the backlog does now.
func (b *Backlog) takesWork() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.refusal == nil && !b.full
}

// Empty reports whether everything has been given to the queue pair.
func (b *Backlog) Empty() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.head == nil && b.items.Len() == 0 && b.open.messages == 0
}

// finished takes back an op that nothing refers to any more.
func (b *Backlog) finished(op *Op) {
	b.freed += op.charge
	if op.Claim != nil {
		op.Claim.Op = nil
		b.shared.loop.Yield()
	}
	if op.Done != nil {
		b.Later(op.Done, op.Err)
	}
	b.recycle(op)
}

// Later queues one of the application's callbacks, behind those of finished ops.
func (b *Backlog) Later(done func(error), err error) {
	b.callbacks.Push(callback{done, err})
	b.cfg.Job.Schedule()
}

// laterUntil queues a step that runs in each turn until it has finished, and holds up
// the callbacks behind it. There is one at a time.
func (b *Backlog) laterUntil(step func() (finished bool)) {
	b.barrier = step
	b.Later(nil, nil)
}

// RunCallbacks begins a turn. It runs a turn's worth of them, and reports whether that was all.
func (b *Backlog) RunCallbacks() bool { return b.freed|b.callbacks.Len() == 0 || b.runCallbacks() }

func (b *Backlog) runCallbacks() bool {
	if b.freed > 0 {
		b.settle()
	}
	for n := 0; b.callbacks.Len() > 0; n++ {
		if n == perTurn || (b.callbacks.Front().done == nil && !b.barrier()) {
			b.cfg.Job.Schedule()
			return false
		}
		next := b.callbacks.Pop()
		if next.done != nil {
			next.done(next.err)
		}
	}
	return true
}

// Withdraw lets go of a cancelled op's memory, however long the backlog waits.
func (b *Backlog) Withdraw(claim *Claim) {
	if claim.Op != nil {
		claim.Op.DropSlices()
		b.cfg.Job.Schedule()
	}
}

// tick gives back the memory of a backlog that has rested since the last call.
func (b *Backlog) tick() {
	rested := b.wasActive && !b.active
	b.wasActive, b.active = b.active, false
	if rested {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.trim()
	}
}

func (b *Backlog) trim() {
	b.putSpare()
	if b.items.Len() == 0 && b.open.messages == 0 {
		b.spare, b.chunk, b.open = b.chunk, nil, packed{}
		b.putSpare()
	}
	b.items.Trim()
	b.callbacks.Trim()
}

// discard fails a turn's worth of what was never sent, and reports whether the backlog is
// as new. It follows Refuse.
func (b *Backlog) discard(failure error) bool {
	op := b.head
	if op != nil {
		b.head = nil
		op.Unref(failure)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for n := 0; b.items.Len() > 0; n++ {
		if n == perTurn {
			b.cfg.Job.Schedule()
			return false
		}
		op = b.items.Front().op
		b.dropItem()
		if op != nil {
			op.Unref(failure)
		}
	}
	b.open = packed{}
	b.trim()
	b.totals.Backlog, b.freed, b.full, b.answerOwed, b.hadRoom = 0, 0, false, false, false
	b.Clear(full)
	b.turn.Store(asleep)
	return true
}
