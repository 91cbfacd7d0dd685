//go:build !linux

package auth

import (
	"errors"
	"net"
)

func peerUID(net.Conn) (int, error) { return 0, errors.New("peer authentication needs Linux") }
