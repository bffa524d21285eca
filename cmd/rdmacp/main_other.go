//go:build !linux

package main

import "log"

func main() { log.Fatal("rdmacp: it runs only on Linux") }
