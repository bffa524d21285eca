// Package property drives connections with random calls and faults on the
// simulated fabric, and checks what must hold on every schedule. See
// docs/testing.md for running more schedules and replaying one.
package property
