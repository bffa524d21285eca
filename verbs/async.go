package verbs

// The interfaces in this file are optional. Each replaces a call that can sleep
// in a driver or in firmware with one that reports its result later. A provider
// whose calls are quick implements none of them, and pays for no hand-over.
//
// Their methods are called on the loop, and done runs on the loop, never inside
// the call. An object is not closed while one of its own calls is unfinished.

// AsyncStack is implemented by a [Stack] whose Devices can sleep.
type AsyncStack interface {
	DevicesAsync(done func([]DeviceInfo, error))
}

// AsyncDevice is implemented by a [Device] whose AllocPD and CreateCQ can sleep.
type AsyncDevice interface {
	AllocPDAsync(done func(PD, error))
	CreateCQAsync(cfg CQConfig, done func(CQ, error))
}

// AsyncPD is implemented by a [PD] whose CreateSRQ and AllocWindow can sleep.
type AsyncPD interface {
	CreateSRQAsync(cfg SRQConfig, done func(SRQ, error))
	AllocWindowAsync(done func(Window, error))
}

// AsyncID is implemented by an [ID] whose CreateQP can sleep, and whose Listen can if
// it is reliable. Unlike the other objects, the ID may be closed meanwhile: done then
// gets an error, before the callback of Close runs.
type AsyncID interface {
	CreateQPAsync(pd PD, cfg QPConfig, done func(QP, error))
	// ListenAsync may report requests before done runs.
	ListenAsync(backlog int, done func(error))
}

// AsyncQP is implemented by a [QP] whose Fail can sleep.
type AsyncQP interface {
	FailAsync(done func(error))
}

// AsyncCloser is implemented by a [PD], [CQ], [SRQ] or [Window] whose Close can
// sleep. A CQ stops calling Notify as soon as CloseAsync is called.
type AsyncCloser interface {
	CloseAsync(done func(error))
}
