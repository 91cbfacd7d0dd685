package sockets

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAnAcceptedConnectionSendsKeepalives(t *testing.T) {
	listener, err := ListenTCP(t.Context(), &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}, false)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	client, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = client.Close() }()
	conn, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []option{
		{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1}, {unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, 60},
		{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, 10}, {unix.IPPROTO_TCP, unix.TCP_KEEPCNT, 6},
	} {
		var got int
		err := control(raw, func(fd int) (err error) {
			got, err = unix.GetsockoptInt(fd, want.level, want.name)
			return err
		})
		if err != nil || got != want.value {
			t.Errorf("option %v is %d, %v", want, got, err)
		}
	}
}
