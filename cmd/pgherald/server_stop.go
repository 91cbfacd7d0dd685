package main

import (
	"cmp"
	"context"
	"os"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/admin"
	"github.com/pgherald/pgherald/internal/poolconfig"
)

// lastTransactions is how long transactions may go on when clients have been waited for until drain_timeout.
const lastTransactions = 5 * time.Second

// maxSpread bounds the last part of drain_timeout, over which the clients that have stayed are closed.
const maxSpread = 30 * time.Second

// requestShutdown is the console's SHUTDOWN. The first request counts, unless a later one is for an immediate end.
func (s *server) requestShutdown(how admin.Shutdown) {
	if how == admin.Immediately {
		s.finish()
	}
	select {
	case s.shutdowns <- how:
	default:
	}
}

func (s *server) drain(ctx context.Context, waitForClients bool) {
	timeout := cmp.Or(s.current.Load().DrainTimeout, poolconfig.Forever)
	s.log.Info("draining; a second signal stops at once", "clients", s.proxy.Report().Clients)
	notifySystemd(s.log, "STOPPING=1")
	if waitForClients {
		spread := min(timeout/4, maxSpread)
		s.awaitClients(ctx, timeout-spread)
		s.proxy.Dismiss(ctx, spread)
		timeout = min(timeout, lastTransactions)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := s.proxy.Drain(ctx); err != nil {
		s.log.Warn("closing the clients that have not finished", "clients", s.proxy.Report().Clients, "error", err)
	}
}

// awaitClients gives up the ports, to a successor if there is one, and serves the clients until they have left.
func (s *server) awaitClients(ctx context.Context, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// A successor answers the health checks from now on. Without one they must fail.
	for _, c := range s.clusters {
		c.monitor.Leaving.Store(!s.fixed.SoReuseport)
	}
	if err := s.ports.withdraw(ctx, s.fixed.SoReuseport); err != nil {
		s.log.Warn("could not give the ports up cleanly", "error", err)
	}
	// The first wait is unconditional: a connection counts as a client only once it has sent its start-up packet.
	for wait, remain := time.Second, true; remain; wait, remain = 100*time.Millisecond, s.proxy.Report().Clients > 0 {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// finishAtSignal ends the drain when so many signals have come.
func (s *server) finishAtSignal(ctx context.Context, interrupts <-chan os.Signal, count int) error {
	for range count {
		select {
		case <-interrupts:
		case <-ctx.Done():
			return nil
		}
	}
	s.finish()
	return nil
}
