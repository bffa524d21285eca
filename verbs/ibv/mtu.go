//go:build ibverbs && cgo && linux

package ibv

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// A connection takes the dialler's MTU, and nothing in the kernel compares that
// with the listener's. Large packets would then vanish, so we refuse the request.
// The refusal's private data is mtuRefusal and the port's MTU, in two bytes.
const mtuRefusal = "path MTU is over "

// checkMTU runs on a worker, and refuses the request if it fails.
func (id *cmID) checkMTU(path verbs.Path) error {
	ours := id.device.currentMTU(path)
	if path.MTU <= ours {
		return nil
	}
	sendReject(id.c, binary.BigEndian.AppendUint16([]byte(mtuRefusal), uint16(ours)))
	return mtuError(path.MTU, ours)
}

// parseMTURefusal returns nil for any other refusal.
func parseMTURefusal(data []byte, ours int) error {
	rest, ok := bytes.CutPrefix(data, []byte(mtuRefusal))
	if ok && len(rest) >= 2 {
		return mtuError(ours, int(binary.BigEndian.Uint16(rest)))
	}
	return nil
}

func mtuError(dialler, listener int) error {
	return fmt.Errorf("the dialler's RDMA MTU is %d and the listener's only %d (give both network interfaces the same MTU): %w",
		dialler, listener, syscall.EMSGSIZE)
}
