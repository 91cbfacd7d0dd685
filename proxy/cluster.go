package proxy

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy/internal/pool"
)

// Cluster is one Postgres, with its standbys. Upstream, Auth and Notifications are required.
type Cluster struct {
	// Name may be empty for a server's only cluster.
	Name          string
	Upstream      *upstream.Server
	Auth          *auth.Authenticator
	Notifications *fanout.Router
	// ForwardSignal gets the signals for process ids that no client of this cluster has here, and answers as [Server.Signal] does.
	ForwardSignal fanout.SignalFunc
	// DatabaseUsed is told when a database gets its first pool. It must not block.
	DatabaseUsed func(database string)
}

// cluster owns all that is known by the name of a database or of a role, since another cluster may have the same names.
type cluster struct {
	Cluster
	server   *Server
	log      *slog.Logger
	pools    *pool.Set
	standbys standbyWatch
	budget   atomic.Int64 // the most connections to Postgres
	buffers  buffers

	// The server's lock guards these.
	admitted  int // connections that count against MaxClients
	seats     seats
	databases map[string]*database
}

func (s *Server) addCluster(parts Cluster) error {
	if parts.Upstream == nil || parts.Auth == nil || parts.Notifications == nil {
		return errors.New("proxy: Upstream, Auth and Notifications are required")
	}
	if s.clusterNamed(parts.Name) != nil {
		return fmt.Errorf("proxy: two clusters have the name %q", parts.Name)
	}
	c := &cluster{Cluster: parts, server: s, log: s.log, pools: pool.NewSet(s.life), databases: map[string]*database{}}
	c.seats = seats{ofRole: map[string]int{}, ofDatabase: map[string]int{}}
	if c.Name != "" {
		c.log = s.log.With("cluster", c.Name)
	}
	c.Upstream.SetBudget(c.pools)
	s.clusters = append(s.clusters, c)
	return nil
}

// clusterNamed returns nil if there is none.
func (s *Server) clusterNamed(name string) *cluster {
	for _, c := range s.clusters {
		if c.Name == name {
			return c
		}
	}
	return nil
}

// clusterOf finds the cluster of a database, as clients name it.
func (s *Server) clusterOf(settings *Settings, alias string) *cluster {
	if name, placed := settings.ClusterOf[alias]; placed {
		return s.clusterNamed(name)
	}
	return s.clusters[0]
}

func (s *Server) checkClusters(settings *Settings) error {
	for alias, name := range settings.ClusterOf {
		if s.clusterNamed(name) == nil {
			return fmt.Errorf("database %q: there is no cluster %q", alias, name)
		}
	}
	return nil
}

func (c *cluster) allDatabases() []*database {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	return slices.Collect(maps.Values(c.databases))
}

func (c *cluster) allPools() (pools []*rolePool) {
	for _, d := range c.allDatabases() {
		pools = append(pools, d.allPools()...)
	}
	return pools
}

// ReconnectCluster is Reconnect for the databases of one cluster, whose primary has moved.
func (s *Server) ReconnectCluster(name string) {
	for _, p := range s.clusterNamed(name).allPools() {
		p.Retire()
	}
}
