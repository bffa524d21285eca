package device_test

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/device"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func (*qp) PostReceive(requests []verbs.ReceiveRequest) (int, error) { return len(requests), nil }

// A frame can complete while a worker destroys its QP, and its owner then renews the promise.
func TestClosingQPPromisesNothingMore(t *testing.T) {
	r, closed := newRig(t), false
	spec := device.Spec{Sizes: verbs.QPSizes{SendDepth: 128, ReceiveDepth: 8}, Buffers: 3}
	r.open++
	r.run("closing", func() {
		r.Admit(&id{rig: r}, spec, &qpOwner{rig: r}, func(q *device.QP, err error) {
			bed.Must(t, err)
			q.Close(func() {
				q.Shrink(q.Committed())
				closed = true
			})
			q.Promise(3)
			u := q.Device().Usage()
			if u.Promised > u.Posted {
				t.Errorf("%d receives are promised and %d posted", u.Promised, u.Posted)
			}
		})
	}, func() bool { return closed })
}
