package web

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

// maxRows bounds each list of the overview; the admin console has the rest.
const maxRows = 20

type overview struct {
	Version        string        `json:"version"`
	Upstream       string        `json:"upstream"`
	Attention      attention     `json:"attention"`
	AttentionCount int           `json:"attention_count"`
	Now            sample        `json:"now"`
	History        []sample      `json:"history"`
	NotifyQueue    *float64      `json:"notify_queue_usage"` // nil while Postgres is away
	Pools          []pool        `json:"pools"`
	PoolCount      int           `json:"pool_count"`
	Relays         []relay       `json:"relays"`
	Streams        *streamCounts `json:"streams"`  // nil without events_listen
	Standbys       *standbys     `json:"standbys"` // nil unless some database reads from them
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

type relay struct {
	outbox.Stats
	Lag *time.Duration `json:"lag_ns"` // nil while it is unknown
}

// knownLag is nil for a relay that holds no event and cannot read: any number of rows may be waiting for it.
func knownLag(r outbox.Stats, postgresUp bool) *time.Duration {
	if r.Lag == 0 && (r.Error != "" || !postgresUp) {
		return nil
	}
	return &r.Lag
}

type streamCounts struct {
	Streams  int               `json:"open"`
	Resumes  uint64            `json:"resumes"`
	Resets   map[string]uint64 `json:"resets"`
	Refusals map[int]uint64    `json:"refusals"`
}

// status does no I/O. Every view asks for it, to learn soon that this process or Postgres has stopped answering.
func (s *Site) status(*http.Request) (any, error) {
	outages := attention{}
	outages.checkOutages(s.Monitor)
	status := map[string]any{"outages": outages, "admin": s.Admin()}
	if len(s.all) > 1 {
		status["clusters"] = s.clusterChoices()
	}
	return status, nil
}

type clusterChoice struct {
	Name  string `json:"name"`
	Up    bool   `json:"up"`
	Shown bool   `json:"shown"`
}

func (s *Site) clusterChoices() (choices []clusterChoice) {
	for _, other := range s.all {
		choices = append(choices, clusterChoice{Name: other.Monitor.Cluster, Up: other.Monitor.Postgres().Err == nil, Shown: other == s})
	}
	return choices
}

func (s *Site) overview(r *http.Request) (any, error) {
	m := s.Monitor
	o := &overview{Version: m.Version, Upstream: m.Upstream.Primary(), Attention: attention{}, Pools: []pool{}, Relays: []relay{}}
	o.Attention.checkOutages(m)
	postgres := m.Postgres()
	if postgres.Err == nil { // otherwise asking it would only delay the news
		o.addNotifyQueue(postgres.QueueUsage)
		s.addJobs(r.Context(), o)
	}
	o.History, o.Now = s.history.all(), s.history.measure(m)
	o.addPools(m.Report(), postgres.Err == nil)
	o.addStandbys(m)
	o.Attention.checkLosses(m.Router.RecentLosses())
	o.Attention.checkLag(m.Router.Stats(), m.Router.Lagging())
	o.Attention.checkClients(m.Clients())
	for _, running := range m.Relays {
		stats := running.Stats()
		o.Relays = append(o.Relays, relay{stats, knownLag(stats, postgres.Err == nil)})
		o.Attention.checkRelay(stats)
	}
	if m.Events != nil {
		stats := m.Events.Stats()
		o.Streams = &streamCounts{stats.Streams, stats.Resumes, stats.Resets, stats.Refusals}
	}
	o.AttentionCount = len(o.Attention)
	o.Attention = o.Attention.mostUrgent(maxRows)
	return o, nil
}

func (o *overview) addNotifyQueue(usage float64) {
	o.NotifyQueue = &usage
	if usage >= fullQueue {
		o.Attention.fail("notify_queue", fmt.Sprintf("Postgres's NOTIFY queue is %.0f%% full", 100*usage),
			"End the session that listens directly on Postgres and is idle in a transaction.")
	}
}

func (s *Site) addJobs(ctx context.Context, o *overview) {
	databases, err := s.Monitor.Queues(ctx)
	if err != nil {
		o.Attention.fail("jobs", err.Error(), "pgherald doctor says what to fix.")
	}
	if ctx.Err() == nil { // a browser that left says nothing about the jobs
		s.history.setJobs(databases, err)
	}
	o.Attention.checkQueues(databases)
}

func (o *overview) addPools(proxy report.Proxy, postgresUp bool) {
	if proxy.Draining {
		o.Attention.warn("draining", "This process is draining", "It exits when its clients have finished.")
	}
	slices.SortStableFunc(proxy.Pools, func(a, b report.Pool) int {
		return cmp.Or(cmp.Compare(b.ClientsWaiting, a.ClientsWaiting), cmp.Compare(b.ClientsActive, a.ClientsActive))
	})
	o.PoolCount = len(proxy.Pools)
	for _, p := range proxy.Pools[:min(len(proxy.Pools), maxRows)] {
		o.Pools = append(o.Pools, pool{
			Database: monitor.Printable(p.Database), User: monitor.Printable(p.User), Mode: p.Mode, Paused: p.Paused, Size: p.Size,
			Clients: p.ClientsActive + p.ClientsWaiting, Waiting: p.ClientsWaiting, ActiveBackends: p.ServersActive, IdleBackends: p.ServersIdle,
		})
		o.Attention.checkPool(p, postgresUp)
	}
}
