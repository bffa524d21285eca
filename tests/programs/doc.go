// Package programs tests the examples, the commands and the manual's programs from
// outside, as their users run them.
package programs
