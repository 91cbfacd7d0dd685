//go:build !linux

package sockets

import "net"

func keepAlive() (net.ListenConfig, []option) { return net.ListenConfig{KeepAliveConfig: probes}, nil }
