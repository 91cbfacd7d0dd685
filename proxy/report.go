package proxy

import (
	"cmp"
	"crypto/tls"
	"net"
	"slices"
	"sync/atomic"

	"github.com/pgherald/pgherald/internal/ops/report"
	"github.com/pgherald/pgherald/internal/pool"
	"github.com/pgherald/pgherald/internal/session"
)

// Report returns the state of the pools. Its cost does not depend on the number of clients.
func (s *Server) Report() report.Proxy {
	r := report.Proxy{Draining: s.accepting.Err() != nil, Disconnects: map[string]uint64{}}
	s.mu.Lock()
	r.Clients = s.admitted
	s.mu.Unlock()
	s.disconnects.Range(func(reason, count any) bool {
		r.Disconnects[string(reason.(session.Reason))] = count.(*atomic.Uint64).Load()
		return true
	})
	for _, d := range s.allDatabases() {
		d.report(&r)
	}
	slices.SortFunc(r.Databases, func(a, b report.Database) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(r.Pools, func(a, b report.Pool) int {
		return cmp.Or(cmp.Compare(a.Database, b.Database), cmp.Compare(a.User, b.User))
	})
	return r
}

func (d *database) report(r *report.Proxy) {
	var totals pool.Totals
	for _, p := range d.allPools() {
		stats := p.Stats()
		totals = stats.Database
		r.Pools = append(r.Pools, report.Pool{
			Database: d.name, User: p.user, Mode: d.server.settings.Load().of(d.name, p.user).Mode, Size: stats.Size, Paused: stats.Paused,
			ClientsActive: stats.Clients - stats.Waiting, ClientsWaiting: stats.Waiting, MaxWait: stats.LongestWait,
			ServersActive: stats.Active, ServersIdle: stats.Idle, ServersLogin: stats.Opening,
		})
	}
	c := &d.counters
	r.Databases = append(r.Databases, report.Database{
		Name: d.name, Transactions: c.transactions.Load(), Queries: c.queries.Load(), Assignments: totals.Assignments,
		Received: c.received.Load(), Sent: c.sent.Load(), TransactionTime: totals.InUse, WaitTime: totals.Waited,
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
		ProcessID: k.processID, Database: i.database, User: i.user, State: "idle",
		Addr: address(i.remote), LocalAddr: address(i.local), TLS: tlsName(i.tls), ConnectTime: i.connected,
	}
}

func (c *client) report() (row report.Client, connected bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	summary := c.session.Summary()
	row = c.row(c.key)
	row.ApplicationName, row.Channels, row.Lag, row.Statements = summary.ApplicationName, summary.Channels, summary.Lag, summary.Statements
	if c.backend != nil {
		row.ServerProcessID, row.Pinned = c.backend.conn.ProcessID, c.session.Pinned()
	}
	if summary.Busy {
		row.State = "active"
	}
	if wait, waiting := c.pool.Waiting(&c.place); waiting {
		row.State, row.Wait = "waiting", wait
	}
	return row, c.stage < disconnected
}

// Servers lists the pooled backends, oldest first.
func (s *Server) Servers() (list []report.Server) {
	for _, p := range s.poolsOf("") {
		for _, b := range p.backends() {
			row := report.Server{
				ProcessID: b.conn.ProcessID, Database: p.database.name, User: p.user, State: "idle",
				Addr: address(b.conn.RemoteAddr()), LocalAddr: address(b.conn.LocalAddr()), TLS: tlsName(b.tls),
				ConnectTime: b.connected, Statements: int(b.statements.Load()),
			}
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
