// Package verbs is the contract between the reactor and an RDMA provider.
// Applications meet it only in errors and device descriptions; implement it to
// add a provider, and check the result with package verbstest.
//
// Four rules hold for every interface here, unless a method says otherwise:
//
//   - Methods are called on the loop that opened the [Stack], and never block.
//     Work that can wait goes through [Host.Offload].
//   - A done callback runs exactly once, on the loop, after its method has
//     returned. So do the methods of [Sink]: a provider never calls back from
//     inside a call. The exceptions are [CQConfig.Notify], and a callback named
//     result. That marks a call which sleeps in some drivers, and so a provider
//     that has the answer at once gives it inside the call, with no hand-over.
//     No object but an ID is closed while one of its own calls is unfinished.
//   - Slices passed to a method may be reused when it returns. The bytes of a
//     [Segment] belong to the device until its request has completed or its QP
//     is closed, unless they were sent inline.
//   - What a device lacks shows in its [Capabilities], and asking for it gives
//     an error that wraps [errors.ErrUnsupported].
//
// Objects are closed in this order: groups and windows, ID with its QP, SRQ,
// CQ, address handles and memory regions, PD, Stack. The interfaces do not gain
// methods; later features arrive as optional interfaces, like [ReceiveLimiter].
package verbs
