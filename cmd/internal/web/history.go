package web

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/internal/scheduler"
)

const (
	historySpan    = 15 * time.Minute
	sampleInterval = 5 * time.Second
	// queueInterval is longer, because counting jobs costs Postgres a connection and a scan in each database.
	queueInterval = 20 * time.Second
)

// sample holds the figures of one moment, summed over all databases.
type sample struct {
	Time           time.Time `json:"time"`
	Clients        int       `json:"clients"`
	Waiting        int       `json:"waiting"`
	Pinned         int       `json:"pinned"`
	Listeners      int       `json:"listeners"`
	ActiveBackends int       `json:"active_backends"`
	IdleBackends   int       `json:"idle_backends"`
	Streams        int       `json:"streams"`
	QueuedBytes    int       `json:"queued_bytes"`
	MaxLagBytes    int       `json:"max_lag_bytes"`
	RelayLag       *float64  `json:"relay_lag_seconds"` // nil while it is unknown
	jobCounts

	// Counters, which never fall.
	Transactions uint64 `json:"transactions"`
	Received     uint64 `json:"received"`
	Delivered    uint64 `json:"delivered"`
	Losses       uint64 `json:"losses"`
}

// jobCounts are nil while they are unknown.
type jobCounts struct {
	Ready      *int64 `json:"ready"`
	InProgress *int64 `json:"in_progress"`
	Failed     *int64 `json:"failed"`
}

// history keeps the samples of the last historySpan, so that the charts are full when the page opens.
type history struct {
	mu      sync.Mutex
	samples []sample
	jobs    jobCounts // the latest

	measuring    sync.Mutex // keeps the reports in order, and guards transactions
	transactions runningTotal
}

// runningTotal sums a counter over databases, each of which forgets its count when its pools expire.
type runningTotal struct {
	total uint64
	last  map[string]uint64
}

func (t *runningTotal) advance(databases []report.Database) uint64 {
	counts := map[string]uint64{}
	for _, d := range databases {
		counts[d.Name] = d.Transactions
		t.total += d.Transactions
		if last := t.last[d.Name]; last <= d.Transactions {
			t.total -= last
		}
	}
	t.last = counts
	return t.total
}

func (h *history) recordSamples(ctx context.Context, m *monitor.Monitor) {
	every(ctx, sampleInterval, func() { h.add(h.measure(m)) })
}

// recordQueues runs apart, so that a slow Postgres leaves no hole in the other charts.
func (h *history) recordQueues(ctx context.Context, m *monitor.Monitor) {
	every(ctx, queueInterval, func() { h.setJobs(m.Queues(ctx)) })
}

func every(ctx context.Context, interval time.Duration, do func()) {
	tick := time.NewTicker(interval)
	defer tick.Stop()
	for ctx.Err() == nil {
		do()
		select {
		case <-tick.C:
		case <-ctx.Done():
		}
	}
}

func (h *history) add(next sample) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.samples = append(slices.DeleteFunc(h.samples, func(old sample) bool { return next.Time.Sub(old.Time) > historySpan }), next)
}

func (h *history) all() []sample {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.samples)
}

// setJobs takes a sum that lacks a database for no sum at all.
func (h *history) setJobs(databases []scheduler.Stats, err error) {
	var ready, inProgress, failed int64
	for _, d := range databases {
		for _, q := range d.Queues {
			ready += q.Ready
			inProgress += q.InProgress
			failed += q.Failed
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.jobs = jobCounts{}
	if err == nil && len(databases) > 0 {
		h.jobs = jobCounts{&ready, &inProgress, &failed}
	}
}

// longestRelayLag is in seconds, and nil if that of any relay is unknown.
func longestRelayLag(m *monitor.Monitor) *float64 {
	var longest float64
	for _, relay := range m.Relays {
		lag := knownLag(relay.Stats(), m.Postgres().Err == nil)
		if lag == nil {
			return nil
		}
		longest = max(longest, lag.Seconds())
	}
	return &longest
}

// measure does no I/O.
func (h *history) measure(m *monitor.Monitor) sample {
	h.measuring.Lock()
	defer h.measuring.Unlock()
	proxy, router := m.Report(), m.Router.Stats()
	now := sample{Time: time.Now(), Clients: proxy.Clients, QueuedBytes: router.QueuedBytes}
	now.Received, now.Delivered = router.Received, router.Delivered
	now.Transactions = h.transactions.advance(proxy.Databases)
	for _, p := range proxy.Pools {
		now.Waiting += p.ClientsWaiting
		now.ActiveBackends += p.ServersActive
		now.IdleBackends += p.ServersIdle
	}
	for _, c := range m.Clients() {
		if isPinned(c) {
			now.Pinned++
		}
	}
	for _, l := range m.Router.Lagging() {
		now.MaxLagBytes = max(now.MaxLagBytes, l.Lag)
	}
	if m.Events != nil {
		now.Streams = m.Events.Stats().Streams
	}
	for _, count := range router.Losses {
		now.Losses += count
	}
	for _, d := range router.Databases {
		now.Listeners += d.Subscribers
	}
	now.RelayLag = longestRelayLag(m)
	h.mu.Lock()
	defer h.mu.Unlock()
	if m.Postgres().Err != nil {
		h.jobs = jobCounts{}
	}
	now.jobCounts = h.jobs
	return now
}
