package admin

import (
	"math"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
)

func hosts(m *monitor.Monitor) (rows [][]any) {
	backends := map[string]int{}
	for _, s := range m.Servers() {
		backends[s.Host]++
	}
	for _, h := range m.Upstream.Hosts() {
		rows = append(rows, []any{h.Address, h.Role, lagOrNull(h), backends[h.Address], orNull(h.Fault)})
	}
	return rows
}

func servers(m *monitor.Monitor) (rows [][]any) {
	hostAt := map[string]report.Host{}
	for _, h := range m.Upstream.Hosts() {
		hostAt[h.Address] = h
	}
	fallback := fallbackPercents(m.Report())
	for _, s := range m.Servers() {
		on, named := hostAt[s.Host]
		if !named { // a reload has removed its host
			on.Role = report.UnknownRole
		}
		host, port := hostAndPort(s.Addr)
		localHost, localPort := hostAndPort(s.LocalAddr)
		rows = append(rows, []any{
			"S", s.User, s.Database, s.State, host, port, localHost, localPort, timestamp(s.ConnectTime),
			s.ProcessID, s.TLS, s.Statements, orNull(s.ClientProcessID), on.Role, lagOrNull(on), fallback[s.Database],
		})
	}
	return rows
}

// fallbackPercents has them by the names that clients use. Reads are counted by the name in Postgres.
func fallbackPercents(proxy report.Proxy) map[string]any {
	inPostgres, byName := map[string]any{}, map[string]any{}
	for _, d := range proxy.Databases {
		if d.Reads() > 0 {
			inPostgres[d.Name] = int(math.Round(100 * d.FallbackShare()))
		}
	}
	for _, name := range proxy.Names {
		byName[name.Name] = inPostgres[name.Database]
	}
	return byName
}

func lagOrNull(h report.Host) any {
	if !h.LagKnown {
		return nil
	}
	return h.Lag.Milliseconds()
}
