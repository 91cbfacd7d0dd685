package web

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
)

// longStandbyLag is the lag that needs attention. Under load a standby is often passed over for a moment.
const longStandbyLag = time.Second

type standbys struct {
	Hosts []host  `json:"hosts"`
	Reads []reads `json:"reads"`
}

type host struct {
	Address    string   `json:"address"`
	Role       string   `json:"role"`
	LagSeconds *float64 `json:"lag_seconds"` // nil while it is unknown
	PassedOver string   `json:"passed_over"`
}

type reads struct {
	Database      string  `json:"database"`
	Standby       uint64  `json:"standby"`
	Primary       uint64  `json:"primary"`
	FallbackShare float64 `json:"fallback_share"`
}

// addStandbys adds nothing unless some database reads from them.
func (o *overview) addStandbys(m *monitor.Monitor) {
	if !m.Upstream.Standbys().IsFollowed() {
		return
	}
	o.Standbys = &standbys{Reads: readsOf(m.Report().Databases)}
	hosts := m.Upstream.Hosts()
	if len(hosts) == 1 {
		o.Attention.warn("standby", "All reads run on the primary, since upstream names no standby", "Add the standbys to its hosts.")
	}
	for _, h := range hosts {
		row := host{Address: h.Address, Role: h.Role, PassedOver: h.Fault}
		if h.LagKnown {
			row.LagSeconds = new(h.Lag.Seconds())
		}
		o.Standbys.Hosts = append(o.Standbys.Hosts, row)
		if h.Address != m.Upstream.Primary() { // whose faults are outages
			o.Attention.checkStandby(h)
		}
	}
}

// readsOf returns the databases that have read most.
func readsOf(databases []report.Database) []reads {
	slices.SortStableFunc(databases, func(a, b report.Database) int { return cmp.Compare(b.Reads(), a.Reads()) })
	list := []reads{}
	for _, d := range databases[:min(len(databases), maxRows)] {
		if d.Reads() > 0 {
			list = append(list, reads{monitor.Printable(d.Name), d.StandbyReads, d.PrimaryReads, d.FallbackShare()})
		}
	}
	return list
}

func (a *attention) checkStandby(h report.Host) {
	const hint = "Reads go to the other standbys, or else to the primary."
	switch {
	case h.Fault != "" && h.Fault != report.LagFault:
		a.warn("standby", fmt.Sprintf("The host %s is passed over: %s", h.Address, h.Fault), hint).Host = h.Address
	case h.Lag >= longStandbyLag:
		a.warn("standby", fmt.Sprintf("The standby %s is %v behind", h.Address, h.Lag.Round(time.Second)),
			"Reads that need those commits go elsewhere. Look at pg_stat_replication on the primary.").Host = h.Address
	}
}
