// Package simulated holds the tests that run on the simulated fabric and its exact clock,
// and so need neither a network nor time:
//
//   - property_*: random calls and faults, and what must hold on every schedule
//   - profile_*: what real adapters demand of the library, and how it uses memory
//   - dial_*: races between addresses and providers
//   - resume_*: connections that outlive their links
//
// See docs/contributing.md for running more schedules and replaying one.
package simulated
