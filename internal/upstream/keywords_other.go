//go:build !linux

package upstream

import "net"

// setUserTimeout does nothing, as in libpq, on a system without TCP_USER_TIMEOUT.
func setUserTimeout(*net.TCPConn, int) error { return nil }
