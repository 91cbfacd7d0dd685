package main

import (
	"context"

	"github.com/pgherald/pgherald/wire"
)

// signal acts on a client of the cluster in this process. The hub and the uplink are given it before the proxy exists.
func (c *cluster) signal(ctx context.Context, processID uint32, signal wire.Signal) (role string, found bool) {
	return c.server.proxy.Signal(ctx, c.label, processID, signal)
}

func (c *cluster) forwardSignal(ctx context.Context, processID uint32, signal wire.Signal) (role string, found bool) {
	if hub := c.server.hub; hub != nil {
		role, found = hub.ForwardSignal(c.nameAtHub())(ctx, processID, signal)
	}
	if !found && c.uplink != nil {
		role, found = c.uplink.ForwardSignal(ctx, processID, signal)
	}
	return role, found
}
