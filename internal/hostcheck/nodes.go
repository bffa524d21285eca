package hostcheck

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	nodeFolder = "dev/infiniband"
	cmNode     = "rdma_cm"
	passNodes  = "start the container with `--device /dev/infiniband` (not -v), or in Kubernetes request a resource of an RDMA device plugin"
)

// Explain returns the error of opening the provider, unless the device nodes are
// the cause. The provider can only list every remedy, most of them wrong.
func (h Host) Explain(err error) error {
	if h.Err == nil || errors.Is(h.Err, verbs.ErrNoDevice) {
		return err
	}
	nodes := h.nodes()
	if nodes.Advice != "" {
		return errors.New(nodes.String())
	}
	return err
}

// nodes checks the files under /dev/infiniband. Sysfs tells which of them the
// kernel offers, and shows a container the host's devices whether or not it was
// given their nodes.
func (h Host) nodes() Finding {
	offered := slices.DeleteFunc(h.list("sys/class/infiniband_verbs"), func(name string) bool { return !strings.HasPrefix(name, "uverbs") })
	if len(offered) == 0 {
		return Finding{TopicNodes, "the kernel offers programs no node in /dev/infiniband", h.loadModules()}
	}
	var (
		usable  []string
		failure error
	)
	for _, name := range offered {
		err := h.open(name)
		if err == nil {
			usable = append(usable, name)
		} else if failure == nil || errors.Is(failure, fs.ErrNotExist) {
			failure = err
		}
	}
	// A container that was given some of the host's devices is in order.
	if len(usable) > 0 && errors.Is(failure, fs.ErrNotExist) {
		failure = nil
	}
	if failure == nil {
		failure = h.open(cmNode)
		if errors.Is(failure, fs.ErrNotExist) && len(h.list("sys/class/misc", cmNode)) == 0 {
			return Finding{TopicNodes, "the kernel offers programs no /dev/infiniband/" + cmNode, h.loadModules()}
		}
	}
	switch {
	case failure == nil:
		return Finding{Topic: TopicNodes, Fact: "/dev/infiniband has " + strings.Join(append(usable, cmNode), ", ")}
	case errors.Is(failure, fs.ErrNotExist):
		// A host's /dev gets its nodes from the kernel, so this one is not the host's.
		return Finding{TopicNodes, "sysfs shows the host's RDMA devices, but this container or sandbox lacks their nodes (" + failure.Error() + ")",
			passNodes + "; for a systemd unit, turn off PrivateDevices=; to do without the devices, use the provider iwarp"}
	case errors.Is(failure, syscall.EPERM):
		return Finding{TopicNodes, "a device cgroup forbids the nodes (" + failure.Error() + ")", passNodes + "; for a systemd unit, add DeviceAllow="}
	case errors.Is(failure, syscall.EACCES):
		return Finding{TopicNodes, failure.Error(), "give this user read and write access, as the udev rules of the package rdma-core do with mode 0666"}
	}
	return Finding{TopicNodes, failure.Error(), "look for the driver's errors with " + h.onHost("dmesg")}
}

func (h Host) loadModules() string {
	advice := "run " + h.onHost("modprobe -a ib_uverbs rdma_ucm")
	if h.Container {
		advice += ", and " + passNodes
	}
	return advice
}

// open really opens a node, because its mode says nothing of a device cgroup.
func (h Host) open(name string) error {
	node, err := os.OpenFile(filepath.Join(h.root, nodeFolder, name), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return node.Close()
}
