package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"github.com/pgherald/pgherald/cmd/internal/doctor"
)

// doctorCommand takes the settings of serve, so that it judges the server that they would start.
type doctorCommand struct {
	serveCommand `embed:""`
}

func (c *doctorCommand) Run(ctx context.Context, log *slog.Logger, invoked *invocation) error {
	s, err := newServer(invoked, log, nil)
	if err != nil {
		return err
	}
	defer s.close()
	cluster := s.clusters[0]
	clientTLS, err := c.clientTLS()
	if err != nil {
		return err
	}
	failures := doctor.Examine(ctx, os.Stdout, doctor.Subject{
		Upstream: cluster.upstream, Auth: cluster.auth, AuthMode: c.Auth, ClientTLS: clientTLS,
		PoolSize: c.Pool.Size, MaxClients: c.MaxClients, MaxServerConnections: c.MaxServerConnections,
		JobScheduler: c.JobScheduler, Trust: cluster.trust, Relays: cluster.relays,
		Remote: slices.ContainsFunc(s.ports.clientAddrs, isRemote),
	})
	if failures > 0 {
		return fmt.Errorf("%d of the checks failed", failures)
	}
	return nil
}
