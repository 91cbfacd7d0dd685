//go:build !linux

package sockets

import "net"

// Only Linux can filter a listening socket. Elsewhere a connection that
// arrives in the instant of closing may be reset.

func dropNewConnections(*net.TCPListener) error { return nil }

func queued(*net.TCPListener) int { return 0 }
