//go:build !linux

package main

import "log"

func main() { log.Fatal("soak: the reactor runs only on Linux") }
