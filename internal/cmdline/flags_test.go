package cmdline

import (
	"errors"
	"flag"
	"fmt"
	"strings"
	"testing"
)

func newFlags() *flag.FlagSet {
	flags := flag.NewFlagSet("test", flag.ContinueOnError)
	flags.String("addr", "", "a list of `HOST:PORT`")
	flags.String("source", "", "an interface")
	flags.Duration("timeout", 0, "a `DURATION`")
	flags.Int("size", 0, "`BYTES` in a message")
	flags.Int("n", 0, "`N` messages")
	flags.Bool("json", false, "a switch")
	return flags
}

func TestInputAsPeopleTypeIt(t *testing.T) {
	for typed, want := range map[string]string{
		"-size|1MiB":                     "size=1048576 []",
		"--size=1.5 k":                   "size=1536 []",
		"-size|010|-n|-009":              "n=-9 size=10 []",
		"-size|2MB|-n|0x10":              "n=16 size=2000000 []",
		"-addr|a:1,|b:2|x":               "addr=a:1,b:2 [x]",
		"-addr|a:1|,|b:2":                "addr=a:1,b:2 []",
		"-addr| a:1, b:2\r\n":            "addr=a:1,b:2 []",
		"-addr|a:1,|name|out":            "addr=a:1 [name out]",
		"x|-json|y|-timeout|10s|-":       "json=true timeout=10s [x y -]",
		"x|--|-json|--":                  "[x -json --]",
		"-source|--|x":                   "source=-- [x]",
		"-addr|[fe80::1%lo]:1":           "addr=[fe80::1%lo]:1 []",
		"-addr|[fe80::1]:1|-source|eth1": "addr=[fe80::1]:1 source=eth1 []",
	} {
		flags, got := newFlags(), ""
		operands, err := ParseMixed(flags, strings.Split(typed, "|"))
		flags.Visit(func(f *flag.Flag) { got += fmt.Sprintf("%s=%v ", f.Name, f.Value) })
		got += fmt.Sprint(operands)
		if err != nil || got != want {
			t.Errorf("%q gave %s, %v; want %s", typed, got, err, want)
		}
	}
}

func TestMistakesSayWhatToType(t *testing.T) {
	for typed, want := range map[string]string{
		"-timeout 10":             "as in 10s or 10ms",
		"-timeout soon":           "such as 500ms",
		"-size 1MiBs":             "64KiB",
		"-size 99999999999GiB":    "64KiB",
		"-n 1k":                   "whole number",
		"-n":                      "needs an argument",
		"-nope":                   "not defined",
		"host:1":                  "-addr host:1",
		"-addr a:1,[fe80::1]:747": "[fe80::1%eth0]:747",
	} {
		err := Parse(newFlags(), strings.Fields(typed))
		if !errors.As(err, new(usageError)) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v; want %q", typed, err, want)
		}
	}
}
