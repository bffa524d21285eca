package sock

import "golang.org/x/sys/unix"

// Peek is Read, but leaves the bytes in the socket.
func (fd FD) Peek(b []byte) (int, unix.Errno) { return fd.call(unix.SYS_RECVFROM, b, unix.MSG_PEEK) }

// WakeAt makes the socket readable only with n bytes, or at its end. Failure costs only
// an early wake-up.
func (fd FD) WakeAt(n int) { _ = fd.Set(unix.SOL_SOCKET, unix.SO_RCVLOWAT, n) }
