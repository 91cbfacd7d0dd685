package web

import (
	"cmp"
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/fanout"
)

type channel struct {
	Database      string  `json:"database"`
	Name          string  `json:"name"`
	Listeners     int     `json:"listeners"`
	Notifications uint64  `json:"notifications"`
	QueuedBytes   int     `json:"queued_bytes"`
	PerSecond     float64 `json:"per_second"`
}

// peer is whoever listens.
type peer struct {
	Kind string `json:"kind"`
	ID   uint32 `json:"id"`
	Name string `json:"name"`
	Addr string `json:"addr"`
}

func describePeer(p fanout.Peer) peer { return peer{p.Kind, p.ID, monitor.Printable(p.Name), p.Addr} }

type listener struct {
	peer
	Database string `json:"database"`
	Channels int    `json:"channels"`
	Lag      int    `json:"lag_bytes"`
	BehindOn string `json:"behind_on"`
}

type loss struct {
	peer
	Time          time.Time `json:"time"`
	Reason        string    `json:"reason"`
	Database      string    `json:"database"`
	Channel       string    `json:"channel"`
	Notifications int64     `json:"notifications"`
	Listeners     int       `json:"listeners"`
}

// channels puts the busiest first.
func (s *Site) channels(r *http.Request) (any, error) {
	p := readParameters(r, "search", "limit")
	limit := p.limit(defaultRows, mostRows)
	if p.err != nil {
		return nil, p.err
	}
	router, found := s.Monitor.Router, []channel{}
	for _, c := range router.Channels() {
		database, name := monitor.Printable(c.Database), monitor.Printable(c.Name)
		if mentions(p.Get("search"), database, name) {
			found = append(found, channel{database, name, c.Subscribers, c.Notifications, c.QueuedBytes, router.Rate(c.Database, c.Name)})
		}
	}
	slices.SortStableFunc(found, func(a, b channel) int {
		return cmp.Or(
			cmp.Compare(b.QueuedBytes, a.QueuedBytes), cmp.Compare(math.Round(b.PerSecond), math.Round(a.PerSecond)),
			cmp.Compare(b.Notifications, a.Notifications), cmp.Compare(b.Listeners, a.Listeners))
	})
	return map[string]any{"channels": found[:min(len(found), limit)], "total": len(found)}, nil
}

// listeners puts the slowest first.
func (s *Site) listeners(r *http.Request) (any, error) {
	p := readParameters(r, "database", "channel", "kind", "limit")
	limit := p.limit(defaultRows, mostRows)
	if p.err != nil {
		return nil, p.err
	}
	allows := func(parameter, name string) bool {
		return p.Get(parameter) == "" || p.Get(parameter) == monitor.Printable(name)
	}
	chosen := func(database, channel string) bool { return allows("database", database) && allows("channel", channel) }
	found := []listener{}
	for _, l := range s.Monitor.Router.Listeners(chosen) {
		if allows("kind", l.Kind) {
			found = append(found, listener{describePeer(l.Peer), monitor.Printable(l.Database), l.Channels, l.Lag, monitor.Printable(l.BehindOn)})
		}
	}
	slices.SortFunc(found, func(a, b listener) int {
		return cmp.Or(cmp.Compare(b.Lag, a.Lag), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Addr, b.Addr), cmp.Compare(a.ID, b.ID))
	})
	return map[string]any{"listeners": found[:min(len(found), limit)], "total": len(found)}, nil
}

func (s *Site) losses(r *http.Request) (any, error) {
	found := []loss{}
	for _, l := range s.Monitor.Router.RecentLosses() {
		database, channel := monitor.Printable(l.Database), monitor.Printable(l.Channel)
		found = append(found, loss{describePeer(l.Peer), l.Time, l.Reason, database, channel, l.Notifications, l.Listeners})
	}
	return map[string]any{"losses": found}, readParameters(r).err
}
