//go:build linux

package main

import "time"

// job tells a process what to do. It is the server if Addr is empty.
type job struct {
	Kind string
	// Width is how many messages, calls or ranges each of Conns connections has in flight.
	Size, Width, Conns int
	// Memory is the size of each end's buffer in a transfer.
	Memory int
	Spin   time.Duration
	Link   link
	// Network is that of package net, or empty for our stack.
	Network string
	// Kernel means the ibv provider, in the guest.
	Kernel bool
	// Near allows shared memory, and Rings also fails the round if it was not used.
	Near, Rings bool
	// Native means conn/rdmagrpc on our stack, in place of grpc-go on conn/stream.
	Native bool
	// Upload means that the bulk goes from the client to the server.
	Upload bool
	// Redial means a new connection for each request.
	Redial                 bool
	Unbatched, Resume, TLS bool
	// These are for -scale.
	Idle, ReadThreshold int
	NoHeartbeat, Flood  bool

	// These are set for each round.
	Addr      string
	ServerPID int
	Length    time.Duration

	// program plays both ends. Empty means this one.
	program string
}

// outcome is what a client reports.
type outcome struct {
	PerSecond float64
	// CPUEach is the seconds that both processes spent on one operation.
	CPUEach      float64
	P99          time.Duration
	Instructions float64
	// These are for -scale.
	Connect                  time.Duration
	BytesEach, CPU           float64
	Goroutines, LockedKiBAll int
}

// roundTrips is how many a round must span, and also its warm-up, in which windows grow.
const roundTrips = 20

// warmUp is longer for many connections, each of which takes its share of the traffic
// to move to shared memory.
func (j job) warmUp() time.Duration {
	return max(j.Length/2, roundTrips*j.Link.RoundTrip, min(time.Duration(j.Conns)*4*time.Millisecond, time.Second))
}

// ends are the two programs of a kind of job. The server returns its address.
type ends struct {
	serve func(job) (string, error)
	drive func(job) (outcome, error)
}

var kinds = map[string]ends{
	"echo":         {serveEcho, driveEcho},
	"bulk":         {serveSink, driveBulk},
	"flood":        {serveFlood, driveFlood},
	"idle":         {serveEcho, driveIdle},
	"connect":      {serveEcho, driveConnect},
	"connect-tcp":  {serveStreamEcho, driveConnectTCP},
	"batched-tcp":  {serveBatchedTCP, driveBatchedTCP},
	"poller":       {servePoller, drivePoller},
	"overhead":     {serveNothing, driveOverhead},
	"count":        {serveNothing, driveCount},
	"stream-echo":  {serveStreamEcho, driveStreamEcho},
	"stream-bulk":  {serveStreamBulk, driveStreamBulk},
	"http":         {serveHTTP, driveHTTP},
	"rpc":          {serveRPC, driveRPC},
	"unary":        {serveGRPC, driveUnary},
	"grpc-stream":  {serveGRPC, driveGRPCStream},
	"grpc-beside":  {serveGRPC, driveBesideStream},
	"drpc":         {serveDRPC, driveDRPC},
	"transfer":     {serveTransfer, driveTransfer},
	"open":         {serveRegions, driveOpens},
	"rdmacp":       {serveNothing, copier(rdmacp).drive},
	"rsync":        {serveNothing, copier(rsync).drive},
	"transfer-tcp": {serveTransferTCP, driveTransferTCP},
}
