package web

import (
	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
)

var (
	serverRole   = declare("server_role", "Always 1. A host of upstream is primary, standby or unknown.", "host", "role")
	serverLag    = declare("server_lag_seconds", "For how long the primary has had commits that a host lacks, if that is known.", "host")
	standbyReads = declare("standby_reads_total", "Transactions that were meant for a standby, by where they ran: standby or primary.", "database", "server")
)

func (c *collector) collectHosts(values samples) {
	for _, h := range c.monitor.Upstream.Hosts() {
		host := monitor.Printable(h.Address)
		values.add(serverRole, 1, host, h.Role)
		if h.LagKnown {
			values.add(serverLag, h.Lag.Seconds(), host)
		}
	}
}

func collectReads(values samples, d report.Database, label string) {
	if d.Reads() > 0 {
		values.add(standbyReads, float64(d.StandbyReads), label, report.StandbyRole)
		values.add(standbyReads, float64(d.PrimaryReads), label, report.PrimaryRole)
	}
}
