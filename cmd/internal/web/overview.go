package web

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

// maxRows bounds each list of the overview; the admin console has the rest.
const maxRows = 20

// From these on, a figure needs attention.
const (
	longWait       = 100 * time.Millisecond
	oldTransaction = 5 * time.Minute
	oldReadyJob    = 5 * time.Minute
	longRelayLag   = 10 * time.Second
	fullQueue      = 0.1
)

type overview struct {
	Version     string         `json:"version"`
	Upstream    string         `json:"upstream"`
	Attention   []concern      `json:"attention"`
	Now         sample         `json:"now"`
	History     []sample       `json:"history"`
	NotifyQueue float64        `json:"notify_queue_usage"`
	Pools       []pool         `json:"pools"`
	PoolCount   int            `json:"pool_count"`
	Relays      []outbox.Stats `json:"relays"`
}

// concern is something that needs attention.
type concern struct {
	Kind     string `json:"kind"`
	Severity string `json:"severity"` // error or warning
	Message  string `json:"message"`
	Hint     string `json:"hint"`
	Database string `json:"database,omitempty"`
	Queue    string `json:"queue,omitempty"`
}

type pool struct {
	Database       string `json:"database"`
	User           string `json:"user"`
	Mode           string `json:"mode"`
	Paused         bool   `json:"paused"`
	Size           int    `json:"size"`
	Clients        int    `json:"clients"`
	Waiting        int    `json:"waiting"`
	ActiveBackends int    `json:"active_backends"`
	IdleBackends   int    `json:"idle_backends"`
}

func (s *Site) overview(r *http.Request) (any, error) {
	m := s.Monitor
	o := &overview{Version: m.Version, Upstream: m.Upstream.Primary(), Attention: []concern{}, Pools: []pool{}, Relays: []outbox.Stats{}}
	// While Postgres is away, asking it would only delay the news.
	if postgres := m.Postgres(); postgres.Err != nil {
		o.fail("postgres", postgres.Err.Error(), "Check that Postgres runs; pgherald doctor says more.")
	} else {
		if o.NotifyQueue = postgres.QueueUsage; o.NotifyQueue >= fullQueue {
			o.fail("notify_queue", fmt.Sprintf("Postgres's NOTIFY queue is %.0f%% full", 100*o.NotifyQueue),
				"End the session that listens directly on Postgres and is idle in a transaction.")
		}
		databases, err := m.Queues(r.Context())
		if err != nil {
			o.fail("jobs", err.Error(), "pgherald doctor says what to fix.")
		}
		s.history.setJobs(databases)
		o.addQueues(databases)
	}
	if m.Uplink != nil && !m.Uplink.Reachable() {
		o.fail("hub", "No hub can be reached, so LISTEN fails", "Check the hubs, and the setting hub.")
	}
	o.History, o.Now = s.history.all(), s.history.measure(m)
	o.addPools(m.Proxy.Report())
	o.addClients()
	for _, relay := range m.Relays {
		o.addRelay(relay.Stats())
	}
	slices.SortStableFunc(o.Attention, func(a, b concern) int { return cmp.Compare(a.Severity, b.Severity) })
	o.Attention = o.Attention[:min(len(o.Attention), maxRows)]
	return o, nil
}

// fail and warn return the concern, for the caller to say where it is.
func (o *overview) fail(kind, message, hint string) *concern {
	o.Attention = append(o.Attention, concern{Kind: kind, Severity: "error", Message: message, Hint: hint})
	return &o.Attention[len(o.Attention)-1]
}

func (o *overview) warn(kind, message, hint string) *concern {
	added := o.fail(kind, message, hint)
	added.Severity = "warning"
	return added
}

func (c *concern) at(database, queue string) { c.Database, c.Queue = database, queue }

func counted[N int | int64 | uint64](n N, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", n, many)
}

func (o *overview) addQueues(databases []scheduler.Stats) {
	for _, d := range databases {
		if d.OldestTransaction >= oldTransaction {
			o.warn("old_transaction", fmt.Sprintf("A transaction in %s has been open for %v", d.Database, d.OldestTransaction.Round(time.Second)),
				"It holds back vacuum, which slows the queues. Find it by xact_start in pg_stat_activity.").at(d.Database, "")
		}
		for _, q := range d.Queues {
			where := q.Queue
			if len(databases) > 1 {
				where += " of " + d.Database
			}
			if q.Failed > 0 {
				o.fail("failed_jobs", counted(q.Failed, "job has", "jobs have")+" failed in the queue "+where, "Read the errors, then retry or delete.").at(d.Database, q.Queue)
			}
			if q.Paused && q.Pending > 0 {
				o.warn("paused_queue", "The queue "+where+" is paused, with "+counted(q.Pending, "job", "jobs")+" pending", "Resume it when they may run.").at(d.Database, q.Queue)
			} else if q.OldestReady >= oldReadyJob {
				o.warn("slow_queue", fmt.Sprintf("A job in the queue %s has been ready for %v", where, q.OldestReady.Round(time.Second)),
					"Start more workers for it, or raise its limits.").at(d.Database, q.Queue)
			}
		}
	}
}

func (o *overview) addPools(proxy report.Proxy) {
	if proxy.Draining {
		o.warn("draining", "This process is draining", "It exits when its clients have finished.")
	}
	slices.SortStableFunc(proxy.Pools, func(a, b report.Pool) int {
		return cmp.Or(cmp.Compare(b.ClientsWaiting, a.ClientsWaiting), cmp.Compare(b.ClientsActive, a.ClientsActive))
	})
	o.PoolCount = len(proxy.Pools)
	for _, p := range proxy.Pools[:min(len(proxy.Pools), maxRows)] {
		database, user := monitor.Printable(p.Database), monitor.Printable(p.User)
		o.Pools = append(o.Pools, pool{database, user, p.Mode, p.Paused, p.Size, p.ClientsActive + p.ClientsWaiting, p.ClientsWaiting, p.ServersActive, p.ServersIdle})
		if p.ClientsWaiting == 0 || p.MaxWait < longWait {
			continue
		}
		hint := "Look for pinned clients and long transactions, or raise pool_size."
		if p.Paused {
			hint = "The pool is paused: run RESUME in the admin console."
		}
		o.fail("waiting_clients", fmt.Sprintf("%s for a backend of %s as %s, for up to %v", counted(p.ClientsWaiting, "client waits", "clients wait"),
			database, user, p.MaxWait.Round(100*time.Millisecond)), hint).at(database, "")
	}
}

func (o *overview) addClients() {
	if len(o.History) > 0 && o.Now.Losses > o.History[0].Losses {
		o.fail("losses", "Listeners lost notifications "+counted(o.Now.Losses-o.History[0].Losses, "time", "times")+" in the last 15 minutes",
			"Each was told. The log and the metric notification_losses_total give the reason.")
	}
	if o.Now.Pinned > 0 {
		o.warn("pinned_clients", counted(o.Now.Pinned, "client is pinned to a backend", "clients are pinned to backends"), "Others cannot use a pinned backend. The list of clients says why.")
	}
}

func (o *overview) addRelay(r outbox.Stats) {
	o.Relays = append(o.Relays, r)
	switch {
	case r.Error != "":
		o.fail("relay", "The relay "+r.Name+" is "+r.State+": "+r.Error, "Its rows are kept until it can send them.")
	case r.Warning != "":
		o.warn("relay", "The relay "+r.Name+": "+r.Warning, "Postgres keeps that WAL until the relay has caught up.")
	case r.Lag >= longRelayLag:
		o.warn("relay", fmt.Sprintf("The relay %s is %v behind", r.Name, r.Lag.Round(time.Second)), "Check its destination.")
	}
	if r.SetAside > 0 {
		o.warn("set_aside", "The relay "+r.Name+" has set "+counted(r.SetAside, "row", "rows")+" aside", "Nothing sends those by itself.").at(r.Database, "")
	}
}
