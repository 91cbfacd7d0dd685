package upstream

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

func setUserTimeout(socket *net.TCPConn, milliseconds int) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var refused error
	err = raw.Control(func(fd uintptr) {
		refused = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, milliseconds)
	})
	return errors.Join(err, refused)
}
