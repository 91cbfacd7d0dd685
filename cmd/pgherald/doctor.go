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
	subject := doctor.Subject{
		AuthMode: c.Auth, PoolSize: c.Pool.Size, MaxClients: c.MaxClients * len(s.clusters), JobScheduler: c.JobScheduler,
		Remote: slices.ContainsFunc(s.ports.clientAddrs, isRemote),
	}
	if subject.ClientTLS, err = c.clientTLS(); err != nil {
		return err
	}
	tables, err := c.allClusters()
	if err != nil {
		return err
	}
	for _, cluster := range s.clusters {
		subject.Clusters = append(subject.Clusters, doctor.Cluster{
			Name: cluster.label, Upstream: cluster.upstream, Auth: cluster.auth, Trust: cluster.trust, Relays: cluster.relays,
			MaxServerConnections: tables[cluster.name].MaxServerConnections, Readers: c.readersOf(cluster.name),
		})
	}
	failures := doctor.Examine(ctx, os.Stdout, subject)
	if failures > 0 {
		return fmt.Errorf("%d of the checks failed", failures)
	}
	return nil
}
