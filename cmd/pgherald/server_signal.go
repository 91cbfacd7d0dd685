package main

import (
	"context"

	"github.com/pgherald/pgherald/wire"
)

// signal acts on a client of this process. The hub and the uplink are given it before the proxy exists.
func (s *server) signal(ctx context.Context, processID uint32, signal wire.Signal) (role string, found bool) {
	return s.proxy.Signal(ctx, "", processID, signal)
}

func (s *server) forwardSignal(ctx context.Context, processID uint32, signal wire.Signal) (role string, found bool) {
	if s.hub != nil {
		role, found = s.hub.ForwardSignal(ctx, processID, signal)
	}
	if !found && s.uplink != nil {
		role, found = s.uplink.ForwardSignal(ctx, processID, signal)
	}
	return role, found
}
