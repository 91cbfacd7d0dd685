package admin

import (
	"cmp"
	"context"
	"net"
	"strings"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
)

func databases(m *monitor.Monitor) (rows [][]any) {
	host, port := hostAndPort(m.Upstream.Primary())
	if _, _, err := net.SplitHostPort(m.Upstream.Primary()); err != nil {
		host = m.Upstream.Primary() // a socket's path says more than "unix"
	}
	for _, d := range m.Report().Names {
		rows = append(rows, []any{
			d.Name, host, port, d.Database, nil, d.Size, d.MinSize, d.ReserveSize, d.Mode,
			d.MaxServers, d.Servers, d.Clients, d.Paused, d.Disabled,
		})
	}
	return rows
}

func users(m *monitor.Monitor) (rows [][]any) {
	for _, u := range m.Report().Users {
		rows = append(rows, []any{u.Name, orNull(u.Size), orNull(u.Mode), u.MaxServers, u.Servers, u.Clients})
	}
	return rows
}

func lists(_ context.Context, s *session) ([][]any, error) {
	r := s.console.proxy().Report()
	return [][]any{
		{"databases", len(r.Names)}, {"users", len(r.Users)}, {"pools", len(r.Pools)},
		{"used_clients", r.Clients - r.LoggingIn}, {"login_clients", r.LoggingIn},
		{"used_servers", r.Backends}, {"service_servers", r.ServiceConnections}, {"max_servers", r.MaxServerConnections},
		// PgBouncer's caches, which agents expect to find. There are none here.
		{"free_clients", 0}, {"free_servers", 0}, {"dns_names", 0}, {"dns_zones", 0}, {"dns_queries", 0}, {"dns_pending", 0},
	}, nil
}

// statsPart is the columns of SHOW STATS that have the prefix, under the names that PgBouncer gives them in that view.
func statsPart(prefix string) statement {
	kept, names := []int{0}, []string{"database"}
	renamed := map[string]string{"received": "bytes_received", "recv": "bytes_received", "sent": "bytes_sent"}
	for i, column := range statsView.columns {
		if name, found := strings.CutPrefix(column.name, prefix); found {
			kept, names = append(kept, i), append(names, "#"+cmp.Or(renamed[name], name))
		}
	}
	return showByCluster(strings.Join(names, " "), func(ctx context.Context, s *session, m *monitor.Monitor) ([][]any, error) {
		rows, err := stats(ctx, s, m)
		for i, row := range rows {
			rows[i] = nil
			for _, column := range kept {
				rows[i] = append(rows[i], row[column])
			}
		}
		return rows, err
	})
}

// totals is SHOW STATS for all databases together, with a row for each column.
func totals(_ context.Context, s *session) (rows [][]any, _ error) {
	sum := s.console.averagesOf(nil).row(time.Now(), sumOf(s.console.proxy().Report().Databases))
	asInPgBouncer := strings.NewReplacer("_received", "_client_bytes", "_recv", "_client_bytes", "_sent", "_server_bytes")
	for i, column := range statsView.columns[1:] {
		rows = append(rows, []any{asInPgBouncer.Replace(column.name), sum[i+1]})
	}
	return rows, nil
}
