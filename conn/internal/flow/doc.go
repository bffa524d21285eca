// Package flow is the arithmetic of a connection: credits, send slots, pacing, budgets
// and liveness. It does no I/O and is given the time, so each part is tested alone.
package flow
