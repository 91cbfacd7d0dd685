package netloop

import (
	"errors"
	"syscall"
)

// SyscallConn lets a login ask the kernel about the socket, before Adopt.
func (c *Conn) SyscallConn() (syscall.RawConn, error) {
	if socket, ok := c.Conn.(syscall.Conn); ok {
		return socket.SyscallConn()
	}
	return nil, errors.ErrUnsupported
}
