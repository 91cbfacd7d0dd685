package sockets

import (
	"math"
	"net"

	"golang.org/x/sys/unix"
)

// dropNewConnections has the kernel discard the socket's SYN packets. Handshakes that have begun complete.
func dropNewConnections(socket *net.TCPListener) error {
	const flagsOffset, syn, ack = 13, 0x02, 0x10 // in the TCP header, at which the filter's view begins
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: flagsOffset},
		{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: syn | ack},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: syn, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: math.MaxUint32},
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	return control(raw, func(fd int) error {
		return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})
	})
}

// queued counts the connections that wait to be accepted; a closed socket has none.
func queued(socket *net.TCPListener) (count int) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = control(raw, func(fd int) error {
			info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			if err == nil {
				count = int(info.Unacked) // its meaning on a listening socket
			}
			return err
		})
	}
	return count
}
