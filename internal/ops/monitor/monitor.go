// Package monitor gathers the figures of a running server's parts, for the admin
// console, the metrics and the web console.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue/outbox"
	"github.com/pgherald/pgherald/proxy"
)

const (
	probeInterval = time.Second
	queryTimeout  = 5 * time.Second
)

// Monitor knows the parts of a server. Its fields do not change once the server runs.
type Monitor struct {
	Version  string
	Upstream *upstream.Server
	Proxy    *proxy.Server
	Router   *fanout.Router
	Hub      *fanout.Hub    // may be nil
	Uplink   *fanout.Uplink // may be nil
	Jobs     *scheduler.Supervisor
	Relays   []*outbox.Relay

	postgres atomic.Pointer[Postgres]
}

// Postgres is the outcome of the latest probe.
type Postgres struct {
	Err        error   // nil if it answered
	QueueUsage float64 // the share of its notification queue that is in use
}

// Postgres does no I/O, so that a health check answers even when Postgres does not.
func (m *Monitor) Postgres() Postgres {
	if latest := m.postgres.Load(); latest != nil {
		return *latest
	}
	return Postgres{Err: errors.New("no answer from Postgres yet")}
}

// Probe keeps Postgres up to date, on one service connection, until ctx ends.
func (m *Monitor) Probe(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := m.probeUntilFailure(ctx); err != nil {
			m.postgres.Store(&Postgres{Err: err})
			pause(ctx)
		}
	}
	return nil
}

func (m *Monitor) probeUntilFailure(ctx context.Context) error {
	conn, err := m.Upstream.ConnectService(ctx, "")
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_ = conn.Close(ctx) // the socket is closed whatever happens
	}()
	for host := m.Upstream.Primary(); host == m.Upstream.Primary() && ctx.Err() == nil; pause(ctx) {
		usage, err := queueUsage(ctx, conn)
		if err != nil {
			return err
		}
		m.postgres.Store(&Postgres{QueueUsage: usage})
	}
	return nil
}

func queueUsage(ctx context.Context, conn *pgconn.PgConn) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	result := conn.ExecParams(ctx, "SELECT pg_catalog.pg_notification_queue_usage()", nil, nil, nil, nil).Read()
	if result.Err != nil {
		return 0, result.Err
	}
	return strconv.ParseFloat(string(result.Rows[0][0]), 64)
}

func pause(ctx context.Context) {
	select {
	case <-time.After(probeInterval):
	case <-ctx.Done():
	}
}

// Gateways has a row for each gateway and database.
func (m *Monitor) Gateways() []fanout.GatewayStats {
	if m.Hub == nil {
		return nil
	}
	return m.Hub.Gateways()
}

// Queues asks each database that has the job schema. With an error come the databases that answered.
func (m *Monitor) Queues(ctx context.Context) ([]scheduler.Stats, error) {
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
