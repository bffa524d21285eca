package ibv

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

func TestDevicesSelectsPorts(t *testing.T) {
	const every = "mlx5_1:1 mlx5_1:2 mlx5_10:1 mlx5_10:2 rocep1s0F0:1 rocep1s0F0:2"
	for list, want := range map[string]string{
		"":                       every,
		"ALL":                    every,
		"mlx5_1":                 "mlx5_1:1 mlx5_1:2",
		"=mlx5_1:2, mlx5_10/1,":  "mlx5_1:2 mlx5_10:1",
		"MLX5_*:1;rocep1s0f0:2":  "mlx5_1:1 mlx5_10:1 rocep1s0F0:2",
		"^=mlx5_1:1 roce*\r\n":   "mlx5_1:2 mlx5_10:1 mlx5_10:2",
		"mlx5_1:3,not-installed": "",
	} {
		var used []string
		for _, device := range []string{"mlx5_1", "mlx5_10", "rocep1s0F0"} {
			addrs := []netip.Addr{netip.IPv6Loopback()}
			ports := []verbs.PortInfo{{Number: 1, Addrs: addrs}, {Number: 2, Addrs: addrs}}
			unused := Provider{Devices: list}.exclude(device, ports)
			if unused == strings.Contains(want, device+":") {
				t.Errorf("%q: %s is wholly excluded: %v", list, device, unused)
			}
			for _, port := range ports {
				if !port.Excluded || len(port.Addrs) > 0 {
					used = append(used, fmt.Sprint(device, ":", port.Number))
				}
			}
		}
		if strings.Join(used, " ") != want {
			t.Errorf("%q selects %v", list, used)
		}
	}
}

func TestPartitionsAreComparedWithoutMembership(t *testing.T) {
	for _, c := range []struct {
		set, path uint16
		ok        bool
	}{{0, 0xffff, true}, {0x8001, 0x0001, true}, {0x0001, 0x8001, true}, {0x8001, 0xffff, false}} {
		err := Provider{Partition: c.set}.checkPartition(c.path)
		if (err == nil) != c.ok {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
