package main

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// problems names each obstacle in the result of ibv.Devices, with its remedy.
func problems(devices []verbs.DeviceInfo, err error) (found []string) {
	if err != nil {
		found = append(found, err.Error())
	}
	for _, d := range devices {
		for _, p := range d.Ports {
			link := p.Interface
			if link == "" {
				link = "INTERFACE"
			}
			var problem string
			switch {
			case !p.Active && d.Transport == verbs.InfiniBand:
				problem = "is down: check its cable, and that a subnet manager such as opensm runs"
			case !p.Active:
				problem = fmt.Sprintf("is down: check its cable, and run `ip link set %s up`", link)
			case len(p.Addrs) == 0:
				problem = fmt.Sprintf("has no IP address, which connecting needs: run `ip addr add ADDRESS/PREFIX dev %s`", link)
			default:
				continue
			}
			found = append(found, fmt.Sprintf("%s port %d %s", d.Name, p.Number, problem))
		}
	}
	return found
}

// memoryProblems compares the locked-memory limit with what a default pool takes.
func memoryProblems(limit uint64) []string {
	defaults, _ := pool.Config{}.Resolve()
	var effect string
	switch slab, most := uint64(defaults.SlabSize), uint64(defaults.MaxBytes); {
	case limit <= slab:
		effect = fmt.Sprintf("too low for a connection, whose pool starts with %s", sizeText(slab))
	case limit < most:
		effect = fmt.Sprintf("low: it bounds registered memory and the pool, which could grow to %s", sizeText(most))
	default:
		return nil
	}
	return []string{fmt.Sprintf("the locked-memory limit of %s is %s. Raise it with `ulimit -l`, systemd's LimitMEMLOCK= "+
		"or docker's --ulimit memlock=-1; CAP_IPC_LOCK lifts it, except on siw", sizeText(limit), effect)}
}
