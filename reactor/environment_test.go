//go:build linux

package reactor_test

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func setVariable(t *testing.T, assignment string) (name string) {
	name, value, _ := strings.Cut("RDMAREACTOR_"+assignment, "=")
	t.Setenv(name, value)
	return name
}

func TestVariablesAreTakenAsPeopleTypeThem(t *testing.T) {
	ports := func(p ibv.Provider) reactor.Config {
		p.SkipSIW = true
		return reactor.Config{Provider: reactor.Any{RDMA: p}}
	}
	for assignment, want := range map[string]reactor.Config{
		"PROVIDER=":            {},
		"PROVIDER= IWarp\r":    {Provider: iwarp.Provider{}},
		`PAIRING="Off"`:        {Provider: reactor.Any{NoPairing: true}},
		"PAIRING=1":            {},
		"SHARED_MEMORY=false":  {SharedMemory: reactor.SharedMemoryOff},
		"SHARED_MEMORY=ON":     {SharedMemory: reactor.SharedMemoryOn},
		"SPIN=50 µs":           {Spin: 50 * time.Microsecond},
		"SPIN=off":             {},
		"TRAFFIC_CLASS=0X6A":   {TypeOfService: 106},
		"TRAFFIC_CLASS=040":    {TypeOfService: 40},
		"DEVICES='mlx5_0:1'":   ports(ibv.Provider{Devices: "mlx5_0:1"}),
		"GID_INDEX=0":          ports(ibv.Provider{GIDIndex: new(0)}),
		"RELAXED_ORDERING=off": ports(ibv.Provider{StrictOrdering: true}),
		"GID_INDEX=-1":         {},
		"SERVICE_LEVEL=15":     ports(ibv.Provider{ServiceLevel: new(15)}),
		"SERVICE_LEVEL=auto":   {},
		"PARTITION=0x8001":     ports(ibv.Provider{Partition: 0x8001}),
		"PARTITION=7FFF":       ports(ibv.Provider{Partition: 0x7fff}),
	} {
		t.Run(assignment, func(t *testing.T) {
			setVariable(t, assignment)
			got, err := reactor.Config{}.WithEnvironment()
			if err != nil || !reflect.DeepEqual(got, want) {
				t.Errorf("got %+v, %v", got, err)
			}
		})
	}
}

func TestABadVariableIsAnErrorThatNamesIt(t *testing.T) {
	for _, assignment := range []string{
		"PROVIDER=roce", "PAIRING=of", "SHARED_MEMORY=2", "SPIN=50", "SPIN=-1s", "TRAFFIC_CLASS=256", "TRAFFIC_CLASS=af31",
		"DEVICES=mlx5_0:0", "DEVICES=,", "DEVICES=mlx5_0,^mlx5_1", "DEVICES=mlx5_[", "GID_INDEX=256", "SERVICE_LEVEL=16",
		"PARTITION=8001", "PARTITION=0", "PARTITION=0x8000", "PARTITION=0x18001",
	} {
		t.Run(assignment, func(t *testing.T) {
			name := setVariable(t, assignment)
			_, err := reactor.New(reactor.Config{})
			if err == nil || !strings.Contains(err.Error(), name+" is ") {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestTheProgramsSettingsWin(t *testing.T) {
	for _, assignment := range []string{
		"PROVIDER=iwarp", "PAIRING=on", "SHARED_MEMORY=off", "SPIN=1ms", "TRAFFIC_CLASS=8", "DEVICES=a", "GID_INDEX=3", "SERVICE_LEVEL=3", "PARTITION=3",
	} {
		setVariable(t, assignment)
	}
	ports := ibv.Provider{Devices: "b", GIDIndex: new(0), ServiceLevel: new(0), Partition: 1}
	for _, provider := range []verbs.Provider{ports, reactor.Any{RDMA: ports, NoPairing: true}} {
		own := reactor.Config{Provider: provider, SharedMemory: reactor.SharedMemoryOn, Spin: -1, TypeOfService: 4}
		got, err := own.WithEnvironment()
		if err != nil || !reflect.DeepEqual(got, own) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
	got, err := reactor.Config{Provider: &ibv.Provider{Devices: "b"}}.WithEnvironment()
	want := ibv.Provider{Devices: "b", GIDIndex: new(3), ServiceLevel: new(3), Partition: 3}
	if err != nil || !reflect.DeepEqual(got.Provider, want) {
		t.Errorf("a provider with one setting of its own became %+v, %v", got.Provider, err)
	}
}

func TestTheFallbackHidesNoBadSetting(t *testing.T) {
	_, err := reactor.New(reactor.Config{Provider: reactor.Any{RDMA: ibv.Provider{ServiceLevel: new(16)}}})
	if err == nil || !strings.Contains(err.Error(), "ServiceLevel") {
		t.Errorf("got %v", err)
	}
}
