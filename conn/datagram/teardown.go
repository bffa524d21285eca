package datagram

// tearDown releases a link that is in no group any more.
func (l *link) tearDown() {
	l.ended = true
	l.stopWatching()
	l.stopListening()
	if l.admission != nil {
		l.admission.Cancel()
	}
	for l.outbox.ready.Len() > 0 {
		l.endpoint.drop(l.outbox.ready.Pop())
	}
	l.handles.close(l.destroy)
}

func (l *link) stopListening() {
	e, id := l.endpoint, l.listener
	if id != nil {
		l.listener = nil
		e.links++
		e.host.unbind(id, e.linkGone)
	}
}

// destroy returns what the QP was using only after that has gone.
func (l *link) destroy() {
	e := l.endpoint
	switch {
	case l.qp != nil:
		l.qp.Close(func() {
			for l.outbox.posted.Len() > 0 {
				l.retire(false)
			}
			l.qp.Return(l.inbox.buffers)
			e.linkGone()
		})
	case l.id != nil:
		e.host.Hub().CloseID(l.id, e.linkGone)
	default:
		e.linkGone()
	}
}
