package web

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/ops/monitor"
	"github.com/pgherald/pgherald/internal/ops/report"
)

// maxRows bounds each table of the page; the admin console has the rest.
const maxRows = 20

// status is what page/page.js reads, and no API.
type status struct {
	Version  string             `json:"version"`
	Upstream string             `json:"upstream"`
	Problems []string           `json:"problems"`
	Time     int64              `json:"time"` // in Unix milliseconds
	Figures  map[string]float64 `json:"figures"`
	Tables   map[string]*table  `json:"tables"`
}

type table struct {
	Rows  [][]any `json:"rows"`
	Total int     `json:"total"`
}

func (s *Site) serveStatus(w http.ResponseWriter, r *http.Request) {
	m := s.Monitor
	now := &status{Version: m.Version, Upstream: m.Upstream.Primary(), Time: time.Now().UnixMilli(), Figures: map[string]float64{}, Tables: map[string]*table{}}
	postgres := m.Postgres()
	if now.Figures["queueUsage"] = postgres.QueueUsage; postgres.Err != nil {
		now.Problems = append(now.Problems, postgres.Err.Error())
	}
	now.addPools(m.Proxy.Report())
	now.addNotifications(m)
	now.addJobs(r.Context(), m)
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(now) // the browser has gone, if this fails
}

func (s *status) addRow(name string, cells ...any) {
	if s.Tables[name] == nil {
		s.Tables[name] = &table{}
	}
	t := s.Tables[name]
	if t.Total++; t.Total > maxRows {
		return
	}
	for i, cell := range cells {
		if text, isText := cell.(string); isText {
			cells[i] = monitor.Printable(text)
		}
	}
	t.Rows = append(t.Rows, cells)
}

func (s *status) addPools(proxy report.Proxy) {
	if s.Figures["clients"] = float64(proxy.Clients); proxy.Draining {
		s.Problems = append(s.Problems, "draining")
	}
	for _, d := range proxy.Databases {
		s.Figures["transactions"] += float64(d.Transactions)
	}
	slices.SortStableFunc(proxy.Pools, func(a, b report.Pool) int {
		return cmp.Or(cmp.Compare(b.ClientsWaiting, a.ClientsWaiting), cmp.Compare(b.ClientsActive, a.ClientsActive))
	})
	for _, p := range proxy.Pools {
		s.Figures["waiting"] += float64(p.ClientsWaiting)
		s.Figures["active"] += float64(p.ServersActive)
		s.Figures["idle"] += float64(p.ServersIdle)
		mode := p.Mode
		if p.Paused {
			mode += ", paused"
		}
		s.addRow("pools", p.Database, p.User, mode, p.ClientsActive, p.ClientsWaiting, p.ServersActive, p.ServersIdle, p.Size)
	}
}

func (s *status) addNotifications(m *monitor.Monitor) {
	if m.Uplink != nil && !m.Uplink.Reachable() {
		s.Problems = append(s.Problems, "no hub can be reached, so LISTEN fails")
	}
	stats := m.Router.Stats()
	s.Figures["received"], s.Figures["delivered"], s.Figures["queued"] = float64(stats.Received), float64(stats.Delivered), float64(stats.QueuedBytes)
	for _, count := range stats.Losses {
		s.Figures["losses"] += float64(count)
	}
	for _, d := range stats.Databases {
		s.Figures["listeners"] += float64(d.Subscribers)
	}
	channels := m.Router.Channels()
	slices.SortStableFunc(channels, func(a, b fanout.ChannelStats) int { return cmp.Compare(b.Subscribers, a.Subscribers) })
	for _, c := range channels {
		s.addRow("channels", c.Database, c.Name, c.Subscribers, c.Notifications)
	}
	slow := slices.DeleteFunc(m.Proxy.Clients(), func(c report.Client) bool { return c.Lag == 0 })
	slices.SortFunc(slow, func(a, b report.Client) int { return cmp.Compare(b.Lag, a.Lag) })
	for _, c := range slow {
		s.Figures["maxLag"] = max(s.Figures["maxLag"], float64(c.Lag))
		s.addRow("slow", c.Database, c.User, c.ApplicationName, c.Addr, c.Lag)
	}
}

func (s *status) addJobs(ctx context.Context, m *monitor.Monitor) {
	databases, err := m.Queues(ctx)
	if err != nil {
		s.Problems = append(s.Problems, "job queues: "+err.Error())
	}
	for _, d := range databases {
		for _, q := range d.Queues {
			s.Figures["ready"] += float64(q.Ready)
			s.Figures["inProgress"] += float64(q.InProgress)
			s.addRow("queues", d.Database, q.Queue, q.Pending, q.Ready, q.InProgress, q.Failed)
		}
	}
	for _, relay := range m.Relays {
		r := relay.Stats()
		s.Figures["relayLag"] = max(s.Figures["relayLag"], r.Lag.Seconds())
		s.addRow("relays", r.Name, r.Table, r.Destination, r.State, r.Relayed, r.Lag.Seconds())
		if problem := cmp.Or(r.Error, r.Warning); problem != "" {
			s.Problems = append(s.Problems, "relay "+r.Name+": "+problem)
		}
	}
}
