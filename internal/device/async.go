package device

import (
	"io"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// The functions here make the calls that can sleep in a driver. Each uses the
// provider's asynchronous form if it has one, and otherwise calls done at once.

func listDevices(stack verbs.Stack, done func([]verbs.DeviceInfo, error)) {
	if async, ok := stack.(verbs.AsyncStack); ok {
		async.DevicesAsync(done)
		return
	}
	done(stack.Devices())
}

func allocPD(device verbs.Device, done func(verbs.PD, error)) {
	if async, ok := device.(verbs.AsyncDevice); ok {
		async.AllocPDAsync(done)
		return
	}
	done(device.AllocPD())
}

func createCQ(device verbs.Device, cfg verbs.CQConfig, done func(verbs.CQ, error)) {
	if async, ok := device.(verbs.AsyncDevice); ok {
		async.CreateCQAsync(cfg, done)
		return
	}
	done(device.CreateCQ(cfg))
}

func createSRQ(pd verbs.PD, cfg verbs.SRQConfig, done func(verbs.SRQ, error)) {
	if async, ok := pd.(verbs.AsyncPD); ok {
		async.CreateSRQAsync(cfg, done)
		return
	}
	done(pd.CreateSRQ(cfg))
}

func createQP(id verbs.ID, pd verbs.PD, cfg verbs.QPConfig, done func(verbs.QP, error)) {
	if async, ok := id.(verbs.AsyncID); ok {
		async.CreateQPAsync(pd, cfg, done)
		return
	}
	done(id.CreateQP(pd, cfg))
}

// Listen is for a reliable ID, which may be closed meanwhile.
func Listen(id verbs.ID, backlog int, done func(error)) {
	if async, ok := id.(verbs.AsyncID); ok {
		async.ListenAsync(backlog, done)
		return
	}
	done(id.Listen(backlog))
}

func failQP(qp verbs.QP, done func(error)) {
	if async, ok := qp.(verbs.AsyncQP); ok {
		async.FailAsync(done)
		return
	}
	done(qp.Fail())
}

// closeObject logs a failure, which nobody could act on.
func (h *Hub) closeObject(what string, object io.Closer, done func()) {
	finish := func(err error) {
		h.warn("close "+what, err)
		done()
	}
	if async, ok := object.(verbs.AsyncCloser); ok {
		async.CloseAsync(finish)
		return
	}
	finish(object.Close())
}
