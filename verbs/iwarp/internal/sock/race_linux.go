//go:build race

package sock

import "sync/atomic"

// traffic shows the race detector that a receive follows its send, which raw
// system calls hide from it.
var traffic atomic.Uint32

func orderTraffic() { traffic.Add(1) }
