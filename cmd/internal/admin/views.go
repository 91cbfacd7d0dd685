package admin

import (
	"context"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
)

// views are what SHOW can show.
var views = map[string]statement{
	"POOLS": view("database user #cl_active #cl_waiting #sv_active #sv_idle #sv_login #maxwait #maxwait_us pool_mode #pool_size #paused isolation #sv_used #sv_tested", pools),
	"CLIENTS": view("type user database replication state addr #port local_addr #local_port connect_time #wait #wait_us tls application_name "+
		"#prepared_statements #pid #server_pid pinned #channels #lag_bytes #id #query_count #notify_count", clients),
	"SERVERS": view("type user database state addr #port local_addr #local_port connect_time #remote_pid tls #prepared_statements "+
		"#client_pid role #lag_ms #fallback_percent", servers),
	"HOSTS":          view("host role #lag_ms #backends passed_over", hosts),
	"STATS":          statsView,
	"STATS_TOTALS":   statsPart("total_"),
	"STATS_AVERAGES": statsPart("avg_"),
	"TOTALS":         show(columns("name #value"), totals),
	"DATABASES": view("name host #port database force_user #pool_size #min_pool_size #reserve_pool pool_mode "+
		"#max_connections #current_connections #current_client_connections #paused #disabled", databases),
	"USERS":    view("name #pool_size pool_mode #max_user_connections #current_connections #current_client_connections", users),
	"LISTS":    show(columns("list #items"), lists),
	"CONFIG":   show(columns("key value default changeable"), settings),
	"CHANNELS": view("database channel #listeners #notifications #lag_bytes #per_second", channels),
	"GATEWAYS": view("name database state addr #port connect_time #channels #notifications #lag_bytes #resumes", gateways),
	"QUEUES":   showByCluster("database queue #paused #pending #ready #in_progress #failed #oldest_ready_ms #oldest_xact_ms", queues),
	"RELAYS":   view("name database table mode destination state #relayed #set_aside #lag_ms #lag_bytes #retained_wal_bytes error", relays),
	"VERSION":  show(columns("version"), version),
}

var statsView = showByCluster("database #total_server_assignment_count #total_xact_count #total_query_count #total_received #total_sent #total_xact_time #total_wait_time "+
	"#avg_server_assignment_count #avg_xact_count #avg_query_count #avg_recv #avg_sent #avg_xact_time #avg_wait_time "+
	"#total_answered_count #total_settings_applied_count #total_read_back_count", stats)

func show(columns []column, rows func(context.Context, *session) ([][]any, error)) statement {
	return statement{tag: "SHOW", columns: columns, run: rows}
}

// showByCluster is a SHOW that has rows for each cluster. It asks all at once, so that slow ones do not add up.
func showByCluster(names string, rowsOf func(context.Context, *session, *monitor.Monitor) ([][]any, error)) statement {
	shown := show(columns(names), func(ctx context.Context, s *session) ([][]any, error) {
		clusters := s.console.Clusters
		parts, gaps := make([][][]any, len(clusters)), make([]error, len(clusters))
		var asking sync.WaitGroup
		for i, m := range clusters {
			asking.Go(func() { parts[i], gaps[i] = rowsOf(ctx, s, m) })
		}
		asking.Wait()
		var rows [][]any
		for i, m := range clusters {
			if gaps[i] != nil && len(clusters) > 1 {
				s.warn("some databases of the cluster %s are left out: %v", m.Cluster, gaps[i])
			} else if gaps[i] != nil {
				s.warn("some databases are left out: %v", gaps[i])
			}
			for _, row := range parts[i] {
				if len(clusters) > 1 {
					row = append(row, m.Cluster)
				}
				rows = append(rows, row)
			}
		}
		return rows, nil
	})
	shown.byCluster = true
	return shown
}

// view is a SHOW that needs only each cluster's monitor, and cannot fail.
func view(names string, rows func(*monitor.Monitor) [][]any) statement {
	return showByCluster(names, func(_ context.Context, _ *session, m *monitor.Monitor) ([][]any, error) { return rows(m), nil })
}

func version(_ context.Context, s *session) ([][]any, error) {
	return [][]any{{"pgherald " + s.console.Clusters[0].Version}}, nil
}

func pools(m *monitor.Monitor) (rows [][]any) {
	for _, p := range m.Report().Pools {
		rows = append(rows, []any{
			p.Database, p.User, p.ClientsActive, p.ClientsWaiting, p.ServersActive, p.ServersIdle, p.ServersLogin,
			p.MaxWait / time.Second, (p.MaxWait % time.Second).Microseconds(), p.Mode, p.Size, p.Paused, p.Isolation,
			0, 0, // states that no backend has here, and that dashboards for PgBouncer add to the others
		})
	}
	return rows
}

func clients(m *monitor.Monitor) (rows [][]any) {
	for _, c := range m.Clients() {
		replication := "none"
		if c.Replication {
			replication = "yes"
		}
		host, port := hostAndPort(c.Addr)
		localHost, localPort := hostAndPort(c.LocalAddr)
		rows = append(rows, []any{
			"C", c.User, c.Database, replication, c.State, host, port, localHost, localPort, timestamp(c.ConnectTime),
			c.Wait / time.Second, (c.Wait % time.Second).Microseconds(), c.TLS, c.ApplicationName,
			c.Statements, c.ProcessID, orNull(c.ServerProcessID), orNull(c.Pinned), c.Channels, c.Lag, c.ID, c.Queries, c.Notifies,
		})
	}
	return rows
}

// pgBouncersKeys are the other names under which monitoring agents look for a setting.
var pgBouncersKeys = map[string]string{"max_clients": "max_client_conn", "pool_size": "default_pool_size"}

func settings(_ context.Context, s *session) (rows [][]any, _ error) {
	for _, setting := range s.console.Settings() {
		changeable := "no"
		if setting.Reloadable {
			changeable = "yes"
		}
		rows = append(rows, []any{setting.Key, setting.Value, setting.Default, changeable})
		if other, found := pgBouncersKeys[setting.Key]; found {
			rows = append(rows, []any{other, setting.Value, setting.Default, changeable})
		}
	}
	return rows, nil
}

func channels(m *monitor.Monitor) (rows [][]any) {
	for _, c := range m.Router.Channels() {
		rows = append(rows, []any{c.Database, c.Name, c.Subscribers, c.Notifications, c.QueuedBytes, int(m.Router.Rate(c.Database, c.Name) + 0.5)})
	}
	return rows
}

func gateways(m *monitor.Monitor) (rows [][]any) {
	for _, g := range m.Gateways() {
		state := "away"
		if g.Connected {
			state = "connected"
		}
		host, port := hostAndPort(g.Addr)
		rows = append(rows, []any{g.Name, g.Database, state, host, port, timestamp(g.ConnectTime), g.Channels, g.Notifications, g.BufferedBytes, g.Resumes})
	}
	return rows
}

func queues(ctx context.Context, _ *session, m *monitor.Monitor) (rows [][]any, _ error) {
	answered, err := m.Queues(ctx)
	for _, d := range answered {
		for _, q := range d.Queues {
			rows = append(rows, []any{
				d.Database, q.Queue, q.Paused, q.Pending, q.Ready, q.InProgress, q.Failed,
				q.OldestReady.Milliseconds(), d.OldestTransaction.Milliseconds(),
			})
		}
	}
	return rows, err
}

func relays(m *monitor.Monitor) (rows [][]any) {
	for _, relay := range m.Relays {
		r := relay.Stats()
		rows = append(rows, []any{
			r.Name, r.Database, r.Table, r.Mode, r.Destination, r.State, r.Relayed, r.SetAside,
			r.Lag.Milliseconds(), r.LagBytes, r.RetainedWALBytes, orNull(r.Error),
		})
	}
	return rows
}

// hostAndPort calls a Unix socket "unix", as PgBouncer does.
func hostAndPort(address string) (string, int) {
	host, port, _ := net.SplitHostPort(address)
	if number, err := strconv.Atoi(port); err == nil {
		return host, number
	}
	return "unix", 0
}

func timestamp(t time.Time) string { return t.UTC().Format(time.DateTime + " MST") }

func orNull[T comparable](value T) any {
	if value == *new(T) {
		return nil
	}
	return value
}
