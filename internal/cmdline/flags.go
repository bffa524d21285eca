package cmdline

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Parse is ParseMixed for a command without operands.
func Parse(flags *flag.FlagSet, args []string) error {
	operands, err := ParseMixed(flags, args)
	switch {
	case err != nil || len(operands) == 0:
		return err
	case flags.Lookup("addr") != nil && strings.Contains(operands[0], ":"):
		return Usagef("unexpected argument %q; an address follows its flag, as in -addr %s", operands[0], operands[0])
	}
	return Usagef("unexpected argument %q", operands[0])
}

// ParseMixed parses flags, which must be made with flag.ContinueOnError, from anywhere
// before a "--", and returns the other arguments. For -h it prints the usage and returns
// flag.ErrHelp.
//
// A flag's placeholder says what else it takes. BYTES may have a unit, and a list of
// HOST:PORT may have spaces beside its commas, even without quotes.
func ParseMixed(flags *flag.FlagSet, args []string) (operands []string, err error) {
	var clean, addrs []string
	for len(args) > 0 && args[0] != "--" {
		arg := args[0]
		args = args[1:]
		name, value, hasValue := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(arg, "-"), "-"), "=")
		f := flags.Lookup(name)
		switch {
		case !strings.HasPrefix(arg, "-") || arg == "-":
			operands = append(operands, arg)
			continue
		case f == nil || isSwitch(f) || (!hasValue && len(args) == 0):
			clean = append(clean, arg)
			continue
		case !hasValue:
			value, args = args[0], args[1:]
		}
		placeholder, _ := flag.UnquoteUsage(f)
		if strings.HasPrefix(placeholder, "HOST:PORT") {
			value, args = joinList(value, args)
			addrs = append(addrs, strings.Split(value, ",")...)
		}
		normal, err := normalize(f, placeholder, value)
		if err != nil {
			return nil, Usagef("invalid value %q for flag -%s: %w", value, name, err)
		}
		clean = append(clean, "-"+name+"="+normal)
	}
	err = parseClean(flags, clean)
	// A source interface stands for the zone.
	source := flags.Lookup("source")
	for i := 0; i < len(addrs) && err == nil && (source == nil || source.Value.String() == ""); i++ {
		err = CheckZone(addrs[i])
	}
	return append(operands, args[min(1, len(args)):]...), err
}

func parseClean(flags *flag.FlagSet, args []string) error {
	flags.SetOutput(io.Discard)
	err := flags.Parse(args)
	flags.SetOutput(os.Stdout)
	switch {
	case errors.Is(err, flag.ErrHelp):
		flags.Usage()
	case err != nil:
		return Usagef("%w", err)
	}
	return err
}

func isSwitch(f *flag.Flag) bool {
	b, ok := f.Value.(interface{ IsBoolFlag() bool })
	return ok && b.IsBoolFlag()
}

// joinList puts together a list that the shell has split at its spaces.
func joinList(list string, args []string) (joined string, rest []string) {
	for len(args) > 0 && (strings.HasPrefix(args[0], ",") || (strings.HasSuffix(list, ",") && strings.Contains(args[0], ":"))) {
		list, args = list+args[0], args[1:]
	}
	items := strings.Split(list, ",")
	for i := range items {
		items[i] = strings.TrimSpace(items[i])
	}
	return strings.Join(slices.DeleteFunc(items, func(item string) bool { return item == "" }), ","), args
}

// normalize returns a value as package flag wants it. Where that would only say "parse
// error", it says what to type.
func normalize(f *flag.Flag, placeholder, value string) (string, error) {
	getter, ok := f.Value.(flag.Getter)
	if !ok {
		return value, nil
	}
	trimmed := strings.TrimSpace(value)
	switch getter.Get().(type) {
	case time.Duration:
		_, err := Duration(trimmed)
		return trimmed, err
	case int, int64, uint, uint64:
		if placeholder == "BYTES" {
			size, err := Size(trimmed)
			return strconv.Itoa(size), err
		}
		trimmed = withoutLeadingZeros(trimmed)
		_, err := strconv.ParseInt(trimmed, 0, 64)
		if errors.Is(err, strconv.ErrSyntax) {
			return "", errors.New("want a whole number, such as 1000")
		}
		return trimmed, nil
	}
	return value, nil
}

var leadingZeros = regexp.MustCompile(`^([+-]?)0+(\d)`)

// withoutLeadingZeros keeps 010 from being read as octal.
func withoutLeadingZeros(number string) string { return leadingZeros.ReplaceAllString(number, "$1$2") }

// Duration is time.ParseDuration with an error that says what to type.
func Duration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err == nil {
		return d, nil
	}
	_, err = time.ParseDuration(text + "s")
	if err == nil && strings.Trim(text, "0123456789.") == "" {
		return 0, fmt.Errorf("add a unit, as in %ss or %sms", text, text)
	}
	return 0, errors.New("want a number and a unit, such as 500ms, 10s or 2m")
}

// As for dd, a letter alone is a power of 1,024.
var sizeUnits = map[string]float64{
	"": 1, "b": 1,
	"k": 1 << 10, "kib": 1 << 10, "kb": 1e3,
	"m": 1 << 20, "mib": 1 << 20, "mb": 1e6,
	"g": 1 << 30, "gib": 1 << 30, "gb": 1e9,
}

// Size reads a number of bytes, such as 4096, 64k, 1.5MiB or 2 GB.
func Size(text string) (int, error) {
	exact, err := strconv.ParseInt(withoutLeadingZeros(text), 0, 0)
	if err == nil {
		return int(exact), nil
	}
	unit := strings.TrimLeft(text, "0123456789.")
	number, err := strconv.ParseFloat(strings.TrimSuffix(text, unit), 64)
	scale := sizeUnits[strings.ToLower(strings.TrimSpace(unit))]
	if err != nil || scale == 0 || number*scale >= math.MaxInt {
		return 0, errors.New("want a number of bytes, such as 4096, 64KiB or 1MiB")
	}
	return int(math.Round(number * scale)), nil
}

// CheckZone refuses a HOST:PORT with an IPv6 link-local address that names no interface.
func CheckZone(hostPort string) error {
	at, err := netip.ParseAddrPort(hostPort)
	ip := at.Addr().Unmap()
	if err == nil && ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "" {
		return Usagef("%v is link-local, so it needs the name of an interface, as in %v", ip, netip.AddrPortFrom(ip.WithZone("eth0"), at.Port()))
	}
	return nil
}
