package web

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

// From these on, a figure needs attention.
const (
	longWait       = 100 * time.Millisecond
	longIdle       = 10 * time.Second // in a transaction
	oldTransaction = 5 * time.Minute
	oldReadyJob    = 5 * time.Minute
	longRelayLag   = 10 * time.Second
	fullQueue      = 0.1
	lagShare       = 4 // a quarter of the bound at which notifications are lost
)

// concern is something that needs attention.
type concern struct {
	Kind     string `json:"kind"`
	Severity string `json:"severity"` // error or warning
	Message  string `json:"message"`
	Hint     string `json:"hint"`
	Database string `json:"database,omitempty"`
	Queue    string `json:"queue,omitempty"`
	Channel  string `json:"channel,omitempty"`
	Host     string `json:"host,omitempty"`
}

// attention is a list of concerns. Its methods that begin with check add those of one part of the server.
type attention []concern

// fail and warn return the concern, for the caller to say where it is.
func (a *attention) fail(kind, message, hint string) *concern {
	*a = append(*a, concern{Kind: kind, Severity: "error", Message: message, Hint: hint})
	return &(*a)[len(*a)-1]
}

func (a *attention) warn(kind, message, hint string) *concern {
	added := a.fail(kind, message, hint)
	added.Severity = "warning"
	return added
}

func (c *concern) at(database, queue string) { c.Database, c.Queue = database, queue }

// mostUrgent returns up to n concerns, the errors first. The first of each kind has a place, so that many of one kind hide no other.
func (a attention) mostUrgent(n int) attention {
	slices.SortStableFunc(a, func(a, b concern) int { return cmp.Compare(a.Severity, b.Severity) })
	unlisted := map[string]bool{}
	for _, c := range a {
		unlisted[c.Kind] = true
	}
	urgent := attention{}
	for _, c := range a {
		if unlisted[c.Kind] || len(urgent)+len(unlisted) < n {
			urgent = append(urgent, c)
			delete(unlisted, c.Kind)
		}
	}
	return urgent
}

func counted[N int | int64 | uint64](n N, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", n, many)
}

func mebibytes(bytes int) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }

// checkOutages finds what makes every view doubtful. It does no I/O.
func (a *attention) checkOutages(m *monitor.Monitor) {
	if err := m.Postgres().Err; err != nil {
		a.fail("postgres", "Postgres cannot be reached: "+err.Error(), "Check that Postgres runs; pgherald doctor says more.")
	}
	if m.Uplink != nil && !m.Uplink.Reachable() {
		a.fail("hub", "No hub can be reached, so LISTEN fails", "Check the hubs, and the setting hub.")
	}
}

func (a *attention) checkQueues(databases []scheduler.Stats) {
	for _, d := range databases {
		if d.OldestTransaction >= oldTransaction {
			a.warn("old_transaction", fmt.Sprintf("A transaction in %s has been open for %v", d.Database, d.OldestTransaction.Round(time.Second)),
				"It holds back vacuum, which slows the queues. Find it by xact_start in pg_stat_activity.").at(d.Database, "")
		}
		for _, q := range d.Queues {
			where := q.Queue
			if len(databases) > 1 {
				where += " of " + d.Database
			}
			first := len(*a)
			a.checkQueue(q, where)
			for i := first; i < len(*a); i++ {
				(*a)[i].at(d.Database, q.Queue)
			}
		}
	}
}

func (a *attention) checkQueue(q scheduler.QueueStats, where string) {
	if q.Failed > 0 {
		a.fail("failed_jobs", counted(q.Failed, "job has", "jobs have")+" failed in the queue "+where, "Read the errors, then retry or delete.")
	}
	if q.Blocked > 0 {
		a.warn("blocked_jobs", counted(q.Blocked, "job", "jobs")+" in the queue "+where+" cannot start, since an earlier job has failed",
			"Retry the failed job.")
	}
	if q.Paused && q.Pending > 0 {
		a.warn("paused_queue", "The queue "+where+" is paused, with "+counted(q.Pending, "job", "jobs")+" pending",
			"Resume it when they may run.")
	} else if q.OldestReady >= oldReadyJob {
		a.warn("slow_queue", fmt.Sprintf("A job in the queue %s has been ready for %v", where, q.OldestReady.Round(time.Second)),
			"Start more workers for it, or raise its limits or those of its tenants.")
	}
}

func (a *attention) checkPool(p report.Pool, postgresUp bool) {
	if p.ClientsWaiting == 0 || p.MaxWait < longWait {
		return
	}
	hint := "Look for pinned clients and long transactions, or raise pool_size."
	switch {
	case p.Paused:
		hint = "The pool is paused: run RESUME in the admin console."
	case !postgresUp:
		hint = "They wait for Postgres to come back."
	}
	database := monitor.Printable(p.Database)
	who := counted(p.ClientsWaiting, "client waits", "clients wait")
	a.fail("waiting_clients", fmt.Sprintf("%s for a backend of %s as %s, for up to %v",
		who, database, monitor.Printable(p.User), p.MaxWait.Round(100*time.Millisecond)), hint).at(database, "")
}

func (a *attention) checkClients(clients []report.Client) {
	pinned, idle, longest := 0, 0, time.Duration(0)
	for _, c := range clients {
		if isPinned(c) {
			pinned++
		}
		if c.IdleInTransaction && c.InState >= longIdle {
			idle++
			longest = max(longest, c.InState)
		}
	}
	if idle > 0 {
		a.warn("idle_in_transaction", fmt.Sprintf("%s idle in a transaction, for up to %v", counted(idle, "client is", "clients are"),
			longest.Round(time.Second)), "An open transaction keeps its backend and its locks.")
	}
	if pinned > 0 {
		a.warn("pinned_clients", counted(pinned, "client is pinned to a backend", "clients are pinned to backends"),
			"Others cannot use a pinned backend. The list of clients says why.")
	}
}

func (a *attention) checkLag(router fanout.Stats, lagging []fanout.ListenerStats) {
	if len(lagging) == 0 {
		return
	}
	slowest := slices.MaxFunc(lagging, func(a, b fanout.ListenerStats) int { return cmp.Compare(a.Lag, b.Lag) })
	channel := monitor.Printable(slowest.BehindOn)
	var added *concern
	switch {
	case slowest.Lag >= router.MaxSubscriberBytes/lagShare:
		added = a.warn("lag", fmt.Sprintf("A listener is %s behind, most of it on the channel %s", mebibytes(slowest.Lag), channel),
			fmt.Sprintf("At %s (max_client_lag) it loses notifications.", mebibytes(router.MaxSubscriberBytes)))
	case router.QueuedBytes >= router.MaxTotalBytes/lagShare:
		added = a.warn("lag", fmt.Sprintf("Listeners are %s behind in all, the slowest on %s", mebibytes(router.QueuedBytes), channel),
			fmt.Sprintf("At %s (max_total_lag) the slowest lose notifications.", mebibytes(router.MaxTotalBytes)))
	default:
		return
	}
	added.Database, added.Channel = monitor.Printable(slowest.Database), channel
}

// checkLosses takes them the newest first.
func (a *attention) checkLosses(losses []fanout.RecentLoss) {
	if len(losses) == 0 || time.Since(losses[0].Time) > historySpan {
		return
	}
	last := losses[0]
	who := counted(last.Listeners, "listener", "listeners") + " of " + monitor.Printable(last.Database)
	if last.Channel != "" {
		who = monitor.Printable(cmp.Or(last.Name, last.Addr, last.Kind)) + " on the channel " + monitor.Printable(last.Channel)
	}
	a.fail("losses", fmt.Sprintf("Notifications were lost %v ago, by %s", time.Since(last.Time).Round(time.Second), who),
		"Every listener that loses some is told.")
}

func (a *attention) checkRelay(r outbox.Stats) {
	switch {
	case r.Error != "":
		a.fail("relay", "The relay "+r.Name+" is "+r.State+": "+r.Error, "Its rows are kept until it can send them.")
	case r.Warning != "":
		a.warn("relay", "The relay "+r.Name+": "+r.Warning, "Postgres keeps that WAL until the relay has caught up.")
	case r.Lag >= longRelayLag:
		a.warn("relay", fmt.Sprintf("The relay %s is %v behind", r.Name, r.Lag.Round(time.Second)), "Check its destination.")
	}
	if r.SetAside > 0 {
		a.warn("set_aside", "The relay "+r.Name+" has set "+counted(r.SetAside, "row", "rows")+" aside",
			"Nothing sends those by itself.").at(r.Database, "")
	}
}
