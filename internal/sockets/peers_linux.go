package sockets

import (
	"net"
	"os"

	"golang.org/x/sys/unix"
)

const hasAbstractSockets = true

func sameAccount(conn net.Conn) bool {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return false
	}
	var peer *unix.Ucred
	err = control(raw, func(fd int) (err error) {
		peer, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	})
	return err == nil && int(peer.Uid) == os.Geteuid()
}
