package reactor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// environment is what the RDMAREACTOR_* variables say. Zero means not set.
type environment struct {
	provider      verbs.Provider
	ports         ibv.Provider
	noPairing     bool
	typeOfService uint8
	spin          time.Duration
	sharedMemory  SharedMemory
}

// WithEnvironment returns c with the settings that it leaves at zero taken from the
// RDMAREACTOR_* variables, which docs/adapters.md lists. New calls it, so a program
// needs it only to learn what its reactor will use. The error names each bad variable.
func (c Config) WithEnvironment() (Config, error) {
	env, err := readEnvironment()
	if err != nil {
		return c, err
	}
	if c.Provider == nil {
		c.Provider = env.provider
	}
	c.Provider = env.configure(c.Provider)
	c.TypeOfService = cmp.Or(c.TypeOfService, env.typeOfService)
	c.Spin = cmp.Or(c.Spin, env.spin)
	c.SharedMemory = cmp.Or(c.SharedMemory, env.sharedMemory)
	return c, nil
}

// configure fills in the settings of the providers that have any.
func (env *environment) configure(provider verbs.Provider) verbs.Provider {
	setsPorts := env.ports != ibv.Provider{}
	switch p := provider.(type) {
	case nil:
		if setsPorts || env.noPairing {
			return env.configure(Any{})
		}
	case *Any:
		return env.configure(*p)
	case Any:
		p.NoPairing = p.NoPairing || env.noPairing
		if p.RDMA == nil && setsPorts {
			p.RDMA = ibv.Provider{SkipSIW: true}
		}
		if p.RDMA != nil {
			p.RDMA = env.configure(p.RDMA)
		}
		return p
	case *ibv.Provider:
		return env.configure(*p)
	case ibv.Provider:
		p.Devices = cmp.Or(p.Devices, env.ports.Devices)
		p.GIDIndex = cmp.Or(p.GIDIndex, env.ports.GIDIndex)
		p.Partition = cmp.Or(p.Partition, env.ports.Partition)
		p.ServiceLevel = cmp.Or(p.ServiceLevel, env.ports.ServiceLevel)
		p.StrictOrdering = p.StrictOrdering || env.ports.StrictOrdering
		return p
	}
	return provider
}

func readEnvironment() (environment, error) {
	var errs []error
	env := environment{
		provider: variable(&errs, "PROVIDER", ProviderNamed),
		ports: ibv.Provider{
			Devices:        variable(&errs, "DEVICES", parseDevices),
			GIDIndex:       variable(&errs, "GID_INDEX", parseOptional(ibv.MaxGIDIndex)),
			Partition:      variable(&errs, "PARTITION", parsePartition),
			ServiceLevel:   variable(&errs, "SERVICE_LEVEL", parseOptional(ibv.MaxServiceLevel)),
			StrictOrdering: variable(&errs, "RELAXED_ORDERING", parseOff),
		},
		noPairing:     variable(&errs, "PAIRING", parseOff),
		typeOfService: variable(&errs, "TRAFFIC_CLASS", parseTrafficClass),
		spin:          variable(&errs, "SPIN", parseSpin),
		sharedMemory:  variable(&errs, "SHARED_MEMORY", parseSharedMemory),
	}
	return env, errors.Join(errs...)
}

// variable returns zero for one that is empty, or says that it has its default.
func variable[T any](errs *[]error, name string, parse func(string) (T, error)) (value T) {
	name = "RDMAREACTOR_" + name
	// An env file's quotes and carriage returns can reach the process.
	text := strings.ToLower(strings.Trim(os.Getenv(name), " \t\r\n\"'"))
	if text == "" || text == "default" || text == "auto" {
		return value
	}
	value, err := parse(text)
	if err != nil {
		*errs = append(*errs, fmt.Errorf("%s is %q: %w", name, os.Getenv(name), err))
	}
	return value
}

func parseOff(text string) (off bool, err error) {
	switch text {
	case "off", "0", "false", "no", "n", "disable", "disabled":
		return true, nil
	case "on", "1", "true", "yes", "y", "enable", "enabled":
		return false, nil
	}
	return false, errors.New("use on or off")
}

func parseSharedMemory(text string) (SharedMemory, error) {
	off, err := parseOff(text)
	if off {
		return SharedMemoryOff, nil
	}
	return SharedMemoryOn, err
}

func parseDevices(text string) (string, error) {
	return text, ibv.Provider{Devices: text}.Validate()
}

// parseNumber takes decimal or 0x, and unlike Go does not read 010 as octal.
func parseNumber(text string, most int) (int, error) {
	base := 10
	digits, hex := strings.CutPrefix(text, "0x")
	if hex {
		base = 16
	}
	n, err := strconv.ParseUint(digits, base, 16)
	if err != nil || int(n) > most {
		return 0, fmt.Errorf("use a number from 0 to %d", most)
	}
	return int(n), nil
}

// parseOptional takes -1 for the default, as NCCL's variables do.
func parseOptional(most int) func(string) (*int, error) {
	return func(text string) (*int, error) {
		if text == "-1" {
			return nil, nil
		}
		n, err := parseNumber(text, most)
		return &n, err
	}
}

func parseTrafficClass(text string) (uint8, error) {
	n, err := parseNumber(text, 255)
	if err != nil {
		return 0, fmt.Errorf("%w, which is four times the DSCP value", err)
	}
	return uint8(n), nil
}

// parsePartition refuses 8001, which the interface ib0.8001 means as hexadecimal and
// another tool as decimal.
func parsePartition(text string) (uint16, error) {
	if strings.ContainsAny(text, "abcdef") && !strings.HasPrefix(text, "0x") {
		text = "0x" + text
	}
	key, err := parseNumber(text, 0xffff)
	ambiguous := key > 9 && !strings.HasPrefix(text, "0x")
	if err != nil || ambiguous || key&0x7fff == 0 {
		return 0, errors.New("use the partition's key, not its index, in hexadecimal with 0x, as in 0x8001")
	}
	return uint16(key), nil
}

func parseSpin(text string) (time.Duration, error) {
	off, _ := parseOff(text)
	if off {
		return 0, nil
	}
	spin, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil || spin < 0 {
		return 0, errors.New("use a time with its unit, as in 50us, or off")
	}
	return spin, nil
}
