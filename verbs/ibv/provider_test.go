package ibv

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

func TestOnlyAMachineWithoutDevicesGivesErrNoDevice(t *testing.T) {
	defer func(class string) { deviceClass = class }(deviceClass)
	deviceClass = t.TempDir()
	portDown := errors.New("port down")

	err := noneUsable(ErrNotBuilt)
	if !errors.Is(err, verbs.ErrNoDevice) || !errors.Is(err, ErrNotBuilt) {
		t.Errorf("not built, no device: %v", err)
	}
	err = noneUsable(portDown)
	if !errors.Is(err, verbs.ErrNoDevice) || errors.Is(err, ErrNotBuilt) {
		t.Errorf("built, no device: %v", err)
	}
	mkdirErr := os.Mkdir(filepath.Join(deviceClass, "mlx5_0"), 0o700)
	if mkdirErr != nil {
		t.Fatal(mkdirErr)
	}
	for _, cause := range []error{ErrNotBuilt, portDown} {
		err := noneUsable(cause)
		if errors.Is(err, verbs.ErrNoDevice) || !errors.Is(err, cause) || !strings.Contains(err.Error(), "mlx5_0") {
			t.Errorf("%v, with a device: %v", cause, err)
		}
	}
}

func TestSkippedSIWCountsAsNoDevice(t *testing.T) {
	defer func(class string) { deviceClass = class }(deviceClass)
	deviceClass = t.TempDir()
	add := func(name, description string) {
		folder := filepath.Join(deviceClass, name)
		err := errors.Join(os.Mkdir(folder, 0o700), os.WriteFile(filepath.Join(folder, "node_desc"), []byte(description), 0o600))
		if err != nil {
			t.Fatal(err)
		}
	}
	add("soft0", "Software iWARP stack\n")
	err := Provider{SkipSIW: true}.Check()
	if !errors.Is(err, verbs.ErrNoDevice) || !strings.Contains(err.Error(), "siw") {
		t.Errorf("with siw alone: %v", err)
	}
	err = Provider{}.Check()
	if errors.Is(err, verbs.ErrNoDevice) {
		t.Errorf("with siw allowed: %v", err)
	}
	add("mlx5_0", "host mlx5_0\n")
	err = Provider{SkipSIW: true}.Check()
	if errors.Is(err, verbs.ErrNoDevice) {
		t.Errorf("beside an adapter: %v", err)
	}
}
