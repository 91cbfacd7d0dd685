package upstream

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestKeepalivesReachTheSocket(t *testing.T) {
	for settings, want := range map[string]map[[2]int]int{
		"keepalives=0": {{unix.SOL_SOCKET, unix.SO_KEEPALIVE}: 0},
		"keepalives_idle=31&keepalives_interval=7&keepalives_count=3&tcp_user_timeout=9000": {
			{unix.SOL_SOCKET, unix.SO_KEEPALIVE}: 1, {unix.IPPROTO_TCP, unix.TCP_KEEPIDLE}: 31, {unix.IPPROTO_TCP, unix.TCP_KEEPINTVL}: 7,
			{unix.IPPROTO_TCP, unix.TCP_KEEPCNT}: 3, {unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT}: 9000,
		},
	} {
		login := superuser
		login.Wrap = func(conn net.Conn) net.Conn {
			_ = must(conn.(*net.TCPConn).SyscallConn()).Control(func(fd uintptr) {
				for option, value := range want {
					if got := must(unix.GetsockoptInt(int(fd), option[0], option[1])); got != value {
						t.Errorf("%s: option %d is %d, want %d", settings, option, got, value)
					}
				}
			})
			return conn
		}
		connect(t, must(New(pgtest.Shared(t).DSN("postgres")+"&"+settings)), login)
	}
}
