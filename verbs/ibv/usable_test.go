//go:build linux

package ibv

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// fakeAdapter makes sysfs show one ConnectX on Ethernet, with some files replaced, or left
// out if their text is empty.
func fakeAdapter(t *testing.T, changes map[string]string) {
	class := deviceClass
	t.Cleanup(func() { deviceClass = class })
	deviceClass = t.TempDir()
	for name, text := range map[string]string{
		"node_type": "1: CA", "ports/1/state": "4: ACTIVE", "ports/1/link_layer": "Ethernet", "ports/1/gids/0": "fe80::1", "device/numa_node": "0",
	} {
		change, changed := changes[name]
		if changed {
			text = change
		}
		path := filepath.Join(deviceClass, "mlx5_0", name)
		err := os.MkdirAll(filepath.Dir(path), 0o700)
		if text != "" {
			err = errors.Join(err, os.WriteFile(path, []byte(text+"\n"), 0o600))
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	err := os.Symlink("../../bus/pci/drivers/mlx5_core", filepath.Join(deviceClass, "mlx5_0/device/driver"))
	if err != nil {
		t.Fatal(err)
	}
}

func TestSysfsTellsWhyADeviceIsNotWorthOpening(t *testing.T) {
	for _, tc := range []struct {
		want           string
		files          map[string]string
		devices        string
		singleThreaded string
	}{
		{},
		{files: map[string]string{"ports/1/state": ""}},
		{singleThreaded: "0"},
		{want: "every port is down", files: map[string]string{"ports/1/state": "1: DOWN"}},
		{want: "every port is down", files: map[string]string{"ports/1/state": "2: INIT"}},
		{want: "no reliable connections", files: map[string]string{"node_type": "7: unspecified"}},
		{want: "RoCE is switched off", files: map[string]string{"ports/1/gids/0": ""}},
		{want: "RDMAREACTOR_DEVICES", devices: "mlx5_1"},
		{want: "MLX5_SINGLE_THREADED", singleThreaded: "1"},
	} {
		fakeAdapter(t, tc.files)
		t.Setenv("MLX5_SINGLE_THREADED", tc.singleThreaded)
		p := Provider{Devices: tc.devices}
		errs := []error{checkUsable(p.describeFromSysfs(), nil)}
		if tc.want != "" && load() == nil {
			// Only sysfs has this device, so opening it would give another error.
			errs = append(errs, p.Check())
		}
		for _, err := range errs {
			if (err == nil) != (tc.want == "") || errors.Is(err, verbs.ErrNoDevice) || (err != nil && !strings.Contains(err.Error(), tc.want)) {
				t.Errorf("%+v gives %v", tc, err)
			}
		}
	}
}
