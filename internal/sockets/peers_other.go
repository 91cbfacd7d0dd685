//go:build !linux

package sockets

import "net"

const hasAbstractSockets = false

func sameAccount(net.Conn) bool { return false }
