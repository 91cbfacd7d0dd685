package doctor

import (
	"cmp"
	"context"
	"strings"

	"github.com/pgherald/pgherald/internal/report"
)

// examineStandbys fails nothing, since the primary serves the readers that no standby can.
func (e *examination) examineStandbys(ctx context.Context, run runner) {
	var passedOver []report.Host
	run("standbys", func(ctx context.Context) finding {
		hosts, err := e.Upstream.Survey(ctx)
		if err != nil {
			return warn("none can be used without the primary's position in the WAL: %s", failWith(err).text).
				fixBy("Name the primary in --upstream, and let the service role run pg_control_system and pg_current_wal_insert_lsn there.")
		}
		var usable []string
		for _, host := range hosts {
			if host.Role == report.StandbyRole && host.Fault == "" {
				usable = append(usable, host.Address)
			} else {
				passedOver = append(passedOver, host)
			}
		}
		if len(usable) == 0 {
			return warn("there is none, so the primary serves all reads of: %s", strings.Join(e.Readers, ", ")).
				fixBy("Name the primary and each of its standbys in --upstream, separated by commas.")
		}
		return ok("the primary is followed by %s", strings.Join(usable, ", "))
	})
	for _, host := range passedOver {
		run("standby", func(context.Context) finding {
			return warn("%s is passed over: %s", host.Address, cmp.Or(host.Fault, "it does not answer")).
				fixBy("Have it follow %s and admit the service role, or take it out of --upstream.", e.Upstream.Primary())
		})
	}
	run("timelines", e.checkTimelineRights)
}

func (e *examination) checkTimelineRights(ctx context.Context) finding {
	var granted bool
	var role string
	err := e.conn.QueryRow(ctx, "SELECT pg_has_role('pg_read_all_stats', 'USAGE'), quote_ident(current_user)").Scan(&granted, &role)
	if err != nil {
		return failWith(err)
	}
	if !granted {
		return warn("the service role lacks pg_read_all_stats, so after a failover a standby is passed over until its next restartpoint").
			fixBy("GRANT pg_read_all_stats TO %s", role)
	}
	return ok("the service role can see which one a standby follows")
}
