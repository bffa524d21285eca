// Package load tests, through the public API, that the limits on memory hold and the
// loop stays fair when there is a lot of something: bytes, peers, dials or operations.
//
// It is for the embedded provider alone, since it talks TCP to listeners and is too much
// for an emulated machine.
package load
