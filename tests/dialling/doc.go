// Package dialling tests races between addresses and providers: on a simulated fabric,
// whose clock is exact; beside package net in a namespace (tag netns); and on the
// kernel's devices (tag rdmavm).
package dialling
