package tcpport

import (
	"os"
	"time"
)

// PortSharer is an verbs.ID that listens on a TCP port, and can hand over the clients that know
// only TCP.
type PortSharer interface {
	// SharePort must precede Listen. Take then gets the socket of each client whose first
	// bytes begin no request, with nothing read from it, and must close it. If silence is
	// not zero, it also gets those that have sent nothing for that long.
	SharePort(silence time.Duration, take func(socket *os.File))
}
