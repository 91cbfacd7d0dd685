package main

import (
	"cmp"
	"context"
	"log/slog"
	"math"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/jobtrust"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue/outbox"
	"github.com/pgherald/pgherald/proxy"
)

// cluster joins the parts of a server that belong to one Postgres. No part of one waits for a part of another.
type cluster struct {
	server *server
	name   string
	label  string // the name in the proxy, the log and the consoles: empty if there is no other cluster
	log    *slog.Logger

	upstream *upstream.Server
	trust    jobtrust.Policy
	auth     *auth.Authenticator
	uplink   *fanout.Uplink // nil unless this is a gateway
	router   *fanout.Router
	jobs     *scheduler.Supervisor
	relays   []*outbox.Relay
	revivals []chan struct{} // one for each relay, signalled by a reload
	monitor  *monitor.Monitor
}

// newClusters opens nothing. Hubs is nil unless this is a gateway.
func (s *server) newClusters(hubs *fanout.UplinkOptions) error {
	tables, err := s.fixed.allClusters()
	if err != nil {
		return err
	}
	for _, name := range tables.names() {
		c := &cluster{server: s, name: name, log: s.log}
		if len(tables) > 1 {
			c.label, c.log = name, s.log.With("cluster", name)
		}
		if err := c.newParts(tables[name], hubs); err != nil {
			return inCluster(name, err)
		}
		s.clusters = append(s.clusters, c)
	}
	return nil
}

func (c *cluster) newParts(own clusterSettings, hubs *fanout.UplinkOptions) (err error) {
	if c.upstream, c.trust, err = own.newUpstream(); err != nil {
		return err
	}
	source := fanout.Postgres(c.upstream.ConnectService)
	if hubs != nil {
		options := *hubs
		options.Log, options.Cluster, options.ClusterName, options.Signal = c.log, c.upstream.Cluster, c.nameAtHub(), c.signal
		if c.uplink, err = fanout.NewUplink(options); err != nil {
			return err
		}
		source = c.uplink.Source()
	}
	settings := c.server.fixed
	c.router = fanout.New(source, fanout.Options{
		MaxSubscriberBytes: int(settings.MaxClientLag), MaxTotalBytes: int(settings.MaxTotalLag), Databases: c.databases(), Log: c.log,
	})
	c.jobs = scheduler.NewSupervisor(c.trust.Config, c.log)
	c.jobs.LimitConnections(func() int {
		return min(c.server.proxy.MaxServerConnections(c.label), cmp.Or(c.upstream.Health().Slots, math.MaxInt)) / 3
	})
	c.auth, err = auth.New(c.authConfig(settings, own))
	return err
}

// clusterNamed returns nil if there is none.
func (s *server) clusterNamed(name string) *cluster {
	for _, c := range s.clusters {
		if c.name == name {
			return c
		}
	}
	return nil
}

// close releases what newServer has made.
func (s *server) close() {
	for _, c := range s.clusters {
		c.auth.Close()
	}
}

// nameAtHub is empty for the default cluster, which processes without [clusters] have too.
func (c *cluster) nameAtHub() string {
	if c.name == defaultCluster {
		return ""
	}
	return c.name
}

func (c *cluster) authConfig(all *serveCommand, own clusterSettings) auth.Config {
	return auth.Config{
		Upstream: c.upstream, Log: c.log, Mode: all.Auth, UserFile: own.AuthFile, Query: own.AuthQuery,
		HBAFile: all.AuthHBAFile, ClientCA: all.ClientTLSCAFile != "", ConsoleAlias: all.ConsoleAlias, CacheTTL: all.LoginCacheTTL,
	}
}

func (c *cluster) forProxy() proxy.Cluster {
	return proxy.Cluster{
		Name: c.label, Upstream: c.upstream, Auth: c.auth, Notifications: c.router, ForwardSignal: c.forwardSignal,
		DatabaseUsed: func(name string) {
			if c.server.fixed.JobScheduler && c.trust.Includes(name) {
				c.jobs.Use(name)
			}
		},
	}
}

func (c *cluster) newMonitor() *monitor.Monitor {
	s := c.server
	return &monitor.Monitor{
		Cluster: c.label, NameAtHub: c.nameAtHub(), Version: version(), Proxy: s.proxy, Hub: s.hub, Events: s.events,
		Upstream: c.upstream, Router: c.router, Uplink: c.uplink, Jobs: c.jobs, Relays: c.relays, CheckLogins: c.auth.Check,
	}
}

// startParts gives start what runs for as long as the server does.
func (c *cluster) startParts(start func(run func(context.Context) error)) {
	s := c.server
	start(c.router.Run)
	if c.uplink != nil {
		start(func(ctx context.Context) error { return c.uplink.Run(ctx, s.cancel) })
	}
	if s.fixed.JobScheduler {
		start(c.jobs.Run)
	}
	for i, relay := range c.relays {
		start(func(ctx context.Context) error { return c.runRelay(ctx, relay, c.revivals[i]) })
	}
	start(func(ctx context.Context) error { return c.upstream.Watch(ctx, c.followPrimary) })
	start(c.warnOfFaults)
	if s.ports.http != nil {
		start(c.monitor.Probe)
	}
}

func (c *cluster) followPrimary(event string) {
	c.log.Warn(event, "upstream", c.upstream.Primary())
	c.server.proxy.ReconnectCluster(c.label)
}

// warnOfFaults says at start what clients would otherwise be the first to find.
// It does not stop the server: Postgres may simply be starting too.
func (c *cluster) warnOfFaults(ctx context.Context) error {
	if err := c.auth.Check(ctx); err != nil && ctx.Err() == nil {
		c.log.Warn("clients cannot log in at present; pgherald doctor says what to fix", "error", err)
	}
	return nil
}

// prepareReload changes nothing until apply is called.
func (c *cluster) prepareReload(all *serveCommand, own clusterSettings) (apply func(), err error) {
	moveUpstream, err := c.upstream.Reload(own.Upstream)
	if err != nil {
		return nil, err
	}
	changeLogins, err := c.auth.Prepare(c.authConfig(all, own))
	if err != nil {
		return nil, err
	}
	return func() {
		changeLogins()
		c.upstream.SetPasswordCommand(own.UpstreamPasswordCommand)
		moveUpstream()
		c.router.SetLimits(int(all.MaxClientLag), int(all.MaxTotalLag))
	}, nil
}
