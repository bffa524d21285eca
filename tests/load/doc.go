// Package load tests, through the public API, that the limits on memory hold and the
// loop stays fair when there is a lot of something: bytes, peers, dials or operations.
package load
