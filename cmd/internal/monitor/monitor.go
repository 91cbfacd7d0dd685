// Package monitor gathers the figures of a running server's parts, for the admin
// console, the metrics and the web console.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue/outbox"
	"github.com/pgherald/pgherald/proxy"
)

const (
	probeInterval = time.Second
	queryTimeout  = 5 * time.Second
)

// Monitor knows the parts of a server that serve one cluster. Its fields do not change once the server runs.
type Monitor struct {
	// Cluster is the cluster's name, or empty if there is no other.
	Cluster string
	// NameAtHub is empty for the default cluster.
	NameAtHub string

	Version  string
	Upstream *upstream.Server
	Proxy    *proxy.Server
	Router   *fanout.Router
	Hub      *fanout.Hub    // may be nil
	Uplink   *fanout.Uplink // may be nil
	Events   *fanout.Events // may be nil
	Jobs     *scheduler.Supervisor
	Relays   []*outbox.Relay

	// CheckLogins does what a client's login would.
	CheckLogins func(context.Context) error
	// Leaving is set when the ports are closed, and no successor has them.
	Leaving atomic.Bool

	loginFault atomic.Pointer[error] // nil before the first probe
}

// Postgres does no I/O, so that a health check answers even when Postgres does not.
func (m *Monitor) Postgres() upstream.Health { return m.Upstream.Health() }

// Unready says in a few words why clients should go elsewhere, or is empty.
func (m *Monitor) Unready() string {
	pools, fault, postgres := m.Proxy.Report(), m.loginFault.Load(), m.Postgres().Err
	switch {
	case pools.Draining || m.Leaving.Load():
		return "draining"
	case pools.Paused: // the operator wants clients to wait here
		return ""
	case upstream.IsAway(postgres) || postgres != nil && !errors.As(postgres, new(*pgconn.PgError)):
		return "Postgres does not answer"
	case postgres != nil || fault == nil || *fault != nil:
		return "clients cannot log in"
	}
	return ""
}

// Probe finds out whether logins work, for Unready, until ctx ends.
func (m *Monitor) Probe(ctx context.Context) error {
	for ctx.Err() == nil {
		err := m.CheckLogins(ctx)
		m.loginFault.Store(&err)
		select {
		case <-time.After(probeInterval):
		case <-ctx.Done():
		}
	}
	return nil
}

// Report is the state of the cluster's pools.
func (m *Monitor) Report() report.Proxy { return m.Proxy.ReportOf(m.Cluster) }

// Clients lists the cluster's clients, oldest first.
func (m *Monitor) Clients() []report.Client {
	return slices.DeleteFunc(m.Proxy.Clients(), func(c report.Client) bool { return c.Cluster != m.Cluster })
}

// Servers lists the cluster's pooled backends, oldest first.
func (m *Monitor) Servers() []report.Server {
	return slices.DeleteFunc(m.Proxy.Servers(), func(s report.Server) bool { return s.Cluster != m.Cluster })
}

// Gateways has a row for each gateway and database.
func (m *Monitor) Gateways() []fanout.GatewayStats {
	if m.Hub == nil {
		return nil
	}
	return slices.DeleteFunc(m.Hub.Gateways(), func(g fanout.GatewayStats) bool { return g.Cluster != m.NameAtHub })
}

// Queues asks each database that has the job schema. With an error come the databases that answered.
func (m *Monitor) Queues(ctx context.Context) ([]scheduler.Stats, error) {
	if err := m.Postgres().Err; upstream.IsAway(err) {
		return nil, err // asking a server that hangs would delay the metrics when they are needed most
	}
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	return m.Jobs.Stats(ctx)
}

// Printable makes a name valid UTF-8. Names come in their database's encoding;
// other bytes are written as \xNN, and backslashes doubled, so that names stay distinct.
func Printable(name string) string {
	var text strings.Builder
	for name != "" {
		r, size := utf8.DecodeRuneInString(name)
		switch {
		case r == utf8.RuneError && size == 1, r < ' ':
			fmt.Fprintf(&text, `\x%02x`, name[0])
		case r == '\\':
			text.WriteString(`\\`)
		default:
			text.WriteRune(r)
		}
		name = name[size:]
	}
	return text.String()
}
