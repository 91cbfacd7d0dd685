package proxy

import (
	"cmp"
	"crypto/tls"
	"maps"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/proxy/internal/pool"
	"github.com/pgherald/pgherald/proxy/internal/session"
)

// Report returns the state of the pools. Its cost does not depend on the number of clients.
func (s *Server) Report() report.Proxy { return s.report(s.clusters) }

// ReportOf leaves out what belongs to other clusters. Logins and disconnects belong to none.
func (s *Server) ReportOf(name string) report.Proxy {
	return s.report([]*cluster{s.clusterNamed(name)})
}

func (s *Server) report(clusters []*cluster) report.Proxy {
	r := report.Proxy{Draining: s.accepting.Err() != nil, Disconnects: map[string]uint64{}}
	s.mu.Lock()
	r.LoggingIn = -len(s.clients) - len(s.tunnels)
	for _, c := range s.clusters {
		r.LoggingIn += c.admitted
		r.Clients += c.admitted
		if !slices.Contains(clusters, c) {
			r.Clients -= c.seats.taken()
		}
	}
	r.Paused = slices.Contains(slices.Collect(maps.Values(s.paused)), true)
	s.mu.Unlock()
	s.disconnects.Range(func(reason, count any) bool {
		r.Disconnects[string(reason.(session.Reason))] = count.(*atomic.Uint64).Load()
		return true
	})
	for _, c := range clusters {
		c.report(&r)
	}
	slices.SortStableFunc(r.Databases, func(a, b report.Database) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortStableFunc(r.Pools, func(a, b report.Pool) int {
		return cmp.Or(cmp.Compare(a.Database, b.Database), cmp.Compare(a.User, b.User))
	})
	r.Names, r.Users = s.names(clusters, r.Pools), s.users(r.Pools)
	return r
}

func (c *cluster) report(r *report.Proxy) {
	backends, service := c.pools.Usage()
	if c.Upstream.Health().Err == nil {
		service++ // the one that follows the primary
	}
	r.Backends += backends
	r.ServiceConnections += service
	r.MaxServerConnections += int(c.budget.Load())
	for _, d := range c.allDatabases() {
		d.report(r)
	}
}

// MaxServerConnections returns the bound that is in force for a cluster, whatever it comes from.
func (s *Server) MaxServerConnections(cluster string) int {
	return int(s.clusterNamed(cluster).budget.Load())
}

// usage adds up the backends and clients of the pools, by a name of theirs. The names in also count as unused.
func usage(pools []report.Pool, name func(report.Pool) string, also []string) (names []string, servers, clients map[string]int) {
	servers, clients = map[string]int{}, map[string]int{}
	for _, p := range pools {
		servers[name(p)] += p.ServersActive + p.ServersIdle + p.ServersLogin
		clients[name(p)] += p.ClientsActive + p.ClientsWaiting
	}
	names = slices.AppendSeq(also, maps.Keys(servers))
	slices.Sort(names)
	return slices.Compact(names), servers, clients
}

func (s *Server) names(clusters []*cluster, pools []report.Pool) (list []report.Name) {
	settings := s.settings.Load()
	known := slices.AppendSeq(slices.Collect(maps.Keys(settings.Databases)), maps.Keys(settings.Aliases))
	known = slices.AppendSeq(known, maps.Keys(settings.ClusterOf))
	for name := range s.disabled.Range {
		known = append(known, name.(string))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	known = slices.DeleteFunc(slices.AppendSeq(known, maps.Keys(s.paused)), func(name string) bool {
		return name == "" || !slices.Contains(clusters, s.clusterOf(settings, name))
	})
	names, servers, clients := usage(pools, func(p report.Pool) string { return p.Database }, known)
	for _, name := range names {
		own := settings.Databases[name].Over(settings.Pool).InForce()
		list = append(list, report.Name{
			Name: name, Database: settings.resolve(name), Mode: own.Mode, Size: own.Size, MinSize: own.MinSize, ReserveSize: own.ReserveSize,
			MaxServers: own.MaxDatabaseBackends, Servers: servers[name], Clients: clients[name],
			Paused: s.isPaused(name), Disabled: s.isDisabled(name),
		})
	}
	return list
}

func (s *Server) users(pools []report.Pool) (list []report.User) {
	settings := s.settings.Load()
	names, servers, clients := usage(pools, func(p report.Pool) string { return p.User }, slices.Collect(maps.Keys(settings.Roles)))
	for _, name := range names {
		own := settings.Roles[name]
		list = append(list, report.User{
			Name: name, Mode: own.Mode, Size: own.Size,
			MaxServers: own.Over(settings.Pool).InForce().MaxRoleBackends, Servers: servers[name], Clients: clients[name],
		})
	}
	return list
}

func (d *database) report(r *report.Proxy) {
	byAlias := map[string]pool.Totals{}
	for _, p := range d.allPools() {
		stats := p.Stats()
		byAlias[p.alias] = stats.Database
		r.Pools = append(r.Pools, report.Pool{
			Database: p.alias, User: p.user, Mode: d.server.settings.Load().of(p.alias, p.user).Mode, Size: stats.Size, Paused: stats.Paused,
			Isolation:     p.isolation(),
			ClientsActive: stats.Clients - stats.Waiting, ClientsWaiting: stats.Waiting, MaxWait: stats.LongestWait,
			ServersActive: stats.Active, ServersIdle: stats.Idle, ServersLogin: stats.Opening,
		})
	}
	var totals pool.Totals
	for _, part := range byAlias {
		totals.Waits.Add(&part.Waits)
		totals.Uses.Add(&part.Uses)
	}
	c := &d.counters
	r.Databases = append(r.Databases, report.Database{
		Name: d.name, Transactions: c.transactions.Load(), Queries: c.queries.Load(), Assignments: totals.Waits.Count(),
		Answered: c.answered.Load(), SettingsApplied: c.settingsApplied.Load(), ReadBacks: c.readBacks.Load(),
		Received: c.received.Load(), Sent: c.sent.Load(), TransactionTime: totals.Uses.Sum, WaitTime: totals.Waits.Sum,
		StandbyReads: c.standbyReads.Load(), PrimaryReads: c.primaryReads.Load(),
		Waits: totals.Waits, Durations: totals.Uses,
	})
}

// Clients lists the clients, oldest first.
func (s *Server) Clients() (list []report.Client) {
	for _, c := range s.allClients() {
		if row, connected := c.report(); connected {
			list = append(list, row)
		}
	}
	s.mu.Lock()
	for _, t := range s.tunnels {
		row := t.row(t.key)
		row.State, row.Replication, row.Pinned, row.ServerProcessID = "active", t.replication, "unpooled", t.backend.ProcessID
		list = append(list, row)
	}
	s.mu.Unlock()
	slices.SortFunc(list, func(a, b report.Client) int { return a.ConnectTime.Compare(b.ConnectTime) })
	return list
}

func (i *identity) row(k key) report.Client {
	return report.Client{
		ID: k.slot, ProcessID: k.processID, Cluster: i.cluster.Name, Database: i.alias, User: i.user, State: "idle",
		Addr: address(i.remote), LocalAddr: address(i.local), TLS: tlsName(i.tls), ConnectTime: i.connected,
	}
}

func (c *client) report() (row report.Client, connected bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	summary := c.session.Summary()
	row = c.row(c.key)
	row.Queries, row.Notifies = c.queries+uint64(c.session.Counts.Queries), c.notifies+uint64(c.session.Counts.Notifies)
	row.IdleInTransaction, row.InState = c.activity.kind == session.IdleInBlock, time.Since(c.connected)-c.activity.began
	row.ApplicationName, row.Channels, row.Lag, row.Statements = summary.ApplicationName, summary.Channels, summary.Lag, summary.Statements
	if c.backend != nil {
		row.ServerProcessID, row.Pinned = c.backend.conn.ProcessID, c.session.Pinned()
	}
	if summary.Busy {
		row.State = "active"
	}
	if wait, waiting := c.pool.Waiting(&c.place); waiting {
		row.State, row.Wait, row.InState, row.IdleInTransaction = "waiting", wait, wait, false
	}
	return row, c.stage < disconnected
}

// Servers lists the pooled backends, oldest first.
func (s *Server) Servers() (list []report.Server) {
	for _, p := range s.poolsOf("") {
		for _, b := range p.backends() {
			row := report.Server{
				ProcessID: b.conn.ProcessID, Cluster: p.database.cluster.Name, Database: p.alias, User: p.user, State: "idle",
				Addr: address(b.conn.RemoteAddr()), LocalAddr: address(b.conn.LocalAddr()), TLS: tlsName(b.tls),
				ConnectTime: b.connected, Statements: int(b.statements.Load()),
			}
			row.Host = b.conn.Host()
			if c := b.owner.Load(); c != nil {
				c.mu.Lock()
				row.State, row.ClientProcessID = "active", c.key.processID
				c.mu.Unlock()
			}
			list = append(list, row)
		}
	}
	slices.SortFunc(list, func(a, b report.Server) int { return a.ConnectTime.Compare(b.ConnectTime) })
	return list
}

func address(addr net.Addr) string {
	if addr == nil {
		return ""
	}
	return addr.String()
}

func tlsName(version uint16) string {
	if version == 0 {
		return ""
	}
	return tls.VersionName(version)
}
