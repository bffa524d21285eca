package iwarp

// WithdrawReceives lets a reactor take back receives that it no longer needs, so
// that its pool can shrink. Package device states the contract.
func (r *sharedQueue) WithdrawReceives(n int, take func(id uint64) bool) {
	r.withdraw(&r.domain.stack.spare, n, take)
}

// WithdrawReceives is for a QP that has a receive queue of its own.
func (q *queues) WithdrawReceives(n int, take func(id uint64) bool) {
	q.receives.withdraw(&q.stack.spare, n, take)
}

func (r *receiveQueue) withdraw(spare *spares, n int, take func(id uint64) bool) {
	for range min(n, r.posted.len) {
		w := r.posted.pop()
		w.next = nil
		if take(w.id) {
			r.used--
			spare.recycle(w)
		} else {
			r.posted.push(w)
		}
	}
}
