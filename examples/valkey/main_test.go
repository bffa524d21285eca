//go:build linux

package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

// serveOneKey is a TCP server that keeps one value for each connection, and damages those of one size.
func serveOneKey(t *testing.T, damagedSize int) string {
	t.Helper()
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	go func() {
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			go answer(c, damagedSize)
		}
	}()
	return ln.Addr().String()
}

func answer(c net.Conn, damagedSize int) {
	defer c.Close()
	// Like Valkey, it goes on reading while its replies wait.
	replies := make(chan string, 3*smallValues)
	defer close(replies)
	go func() {
		for reply := range replies {
			_, _ = io.WriteString(c, reply)
		}
	}()
	var value []byte
	input := bufio.NewReader(c)
	for words := readCommand(input); len(words) > 0; words = readCommand(input) {
		switch string(words[0]) {
		case "set":
			value = words[2]
			if len(value) == damagedSize {
				value[0]++
			}
			replies <- "+OK\r\n"
		case "get":
			replies <- fmt.Sprintf("$%d\r\n%s\r\n", len(value), value)
		case "del":
			replies <- ":1\r\n"
		default:
			replies <- "-ERR unknown command\r\n"
		}
	}
}

func readCommand(input *bufio.Reader) (words [][]byte) {
	number := func() int {
		line, _ := input.ReadString('\n')
		n, _ := strconv.Atoi(strings.Trim(line, "*$\r\n"))
		return n
	}
	for range number() {
		size := number()
		word := make([]byte, size+2)
		_, _ = io.ReadFull(input, word)
		words = append(words, word[:size])
	}
	return words
}

// runExample returns the program's exit status and all that it printed.
func runExample(t *testing.T, args ...string) (status int, output string) {
	t.Helper()
	printed, err := exec.CommandContext(t.Context(), testenv.Example(t, "valkey"), args...).CombinedOutput()
	exit, failed := errors.AsType[*exec.ExitError](err)
	if failed {
		return exit.ExitCode(), string(printed)
	}
	testbed.Must(t, err)
	return 0, string(printed)
}

func TestClientOverTCP(t *testing.T) {
	for name, c := range map[string]struct {
		damagedSize, status int
		says                string
	}{
		"right values":                {0, 0, "came back right"},
		"a wrong value":               {100_000, 1, "a value of 100000 bytes: the server returned"},
		"a wrong value in a pipeline": {5, 1, "a pipeline: the server returned"},
	} {
		status, output := runExample(t, "client", "-provider", "iwarp", "-size", "100000", "-addr", serveOneKey(t, c.damagedSize))
		if status != c.status || !strings.Contains(output, c.says) || !strings.Contains(output, "plain TCP") {
			t.Errorf("%s: status %d after %s", name, status, output)
		}
	}
}

func TestProviderIBVNeverFallsBack(t *testing.T) {
	status, output := runExample(t, "client", "-provider", "ibv", "-size", "1", "-addr", serveOneKey(t, 0))
	if status != 1 || strings.Contains(output, "connected") {
		t.Errorf("status %d after %s", status, output)
	}
}

func TestMistakesAreUsageErrors(t *testing.T) {
	for _, args := range [][]string{{}, {"server"}, {"client", "-clients", "0"}, {"client", "-size", "0"}} {
		status, output := runExample(t, args...)
		if status != 2 {
			t.Errorf("%v: status %d after %s", args, status, output)
		}
	}
}
