// Package shm tests connections that move to shared memory, through the public API.
package shm
