package sockets

import (
	"net"

	"golang.org/x/sys/unix"
)

// keepAlive has the listening socket pass its options on, which spares each connection four system calls.
func keepAlive() (net.ListenConfig, []option) {
	return net.ListenConfig{KeepAlive: -1}, []option{
		{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1},
		{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, int(probes.Idle.Seconds())},
		{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, int(probes.Interval.Seconds())},
		{unix.IPPROTO_TCP, unix.TCP_KEEPCNT, probes.Count},
	}
}
