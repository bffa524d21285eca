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

	if err := noneUsable(ErrNotBuilt); !errors.Is(err, verbs.ErrNoDevice) || !errors.Is(err, ErrNotBuilt) {
		t.Errorf("not built, no device: %v", err)
	}
	if err := noneUsable(portDown); !errors.Is(err, verbs.ErrNoDevice) || errors.Is(err, ErrNotBuilt) {
		t.Errorf("built, no device: %v", err)
	}
	if err := os.Mkdir(filepath.Join(deviceClass, "mlx5_0"), 0o700); err != nil {
		t.Fatal(err)
	}
	for _, cause := range []error{ErrNotBuilt, portDown} {
		if err := noneUsable(cause); errors.Is(err, verbs.ErrNoDevice) || !errors.Is(err, cause) || !strings.Contains(err.Error(), "mlx5_0") {
			t.Errorf("%v, with a device: %v", cause, err)
		}
	}
}
