package web

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/report"
)

const defaultRows, mostRows = 200, 100_000

type client struct {
	ProcessID   uint32    `json:"pid"`
	Database    string    `json:"database"`
	User        string    `json:"user"`
	Application string    `json:"application_name"`
	Addr        string    `json:"addr"`
	TLS         string    `json:"tls"`
	ConnectedAt time.Time `json:"connected_at"`
	State       string    `json:"state"`
	Wait        float64   `json:"wait_seconds"`
	Backend     uint32    `json:"backend_pid"`
	Pinned      string    `json:"pinned"`
	Channels    int       `json:"channels"`
	Lag         int       `json:"lag_bytes"`
	Queries     uint64    `json:"queries"`
	Notifies    uint64    `json:"notifies"`
}

type channel struct {
	Database      string  `json:"database"`
	Name          string  `json:"name"`
	Listeners     int     `json:"listeners"`
	Notifications uint64  `json:"notifications"`
	QueuedBytes   int     `json:"queued_bytes"`
	PerSecond     float64 `json:"per_second"`
}

func mentions(search string, texts ...string) bool {
	return search == "" || strings.Contains(strings.ToLower(strings.Join(texts, "\n")), strings.ToLower(search))
}

// isPinned leaves out the clients that are meant to keep a backend.
func isPinned(c report.Client) bool {
	return c.Pinned != "" && c.Pinned != "session mode" && c.Pinned != "unpooled"
}

var clientGroups = map[string]func(report.Client) bool{
	"":        func(report.Client) bool { return true },
	"waiting": func(c report.Client) bool { return c.State == "waiting" },
	"active":  func(c report.Client) bool { return c.State == "active" },
	"pinned":  isPinned,
	"lagging": func(c report.Client) bool { return c.Lag > 0 },
}

// clients puts those that need attention first.
func (s *Site) clients(r *http.Request) (any, error) {
	p := readParameters(r, "only", "search", "limit")
	limit, inGroup := p.limit(defaultRows, mostRows), clientGroups[p.Get("only")]
	if p.err != nil {
		return nil, p.err
	}
	if inGroup == nil {
		return nil, badRequest("only must be waiting, active, pinned or lagging, got %q", p.Get("only"))
	}
	found := slices.DeleteFunc(s.Monitor.Proxy.Clients(), func(c report.Client) bool {
		return !inGroup(c) || !mentions(p.Get("search"), c.Database, c.User, c.ApplicationName, c.Addr)
	})
	slices.SortFunc(found, func(a, b report.Client) int {
		return cmp.Or(cmp.Compare(b.Wait, a.Wait), cmp.Compare(b.Pinned, a.Pinned), cmp.Compare(b.Lag, a.Lag), a.ConnectTime.Compare(b.ConnectTime))
	})
	rows := []client{}
	for _, c := range found[:min(len(found), limit)] {
		rows = append(rows, client{
			ProcessID: c.ProcessID, Database: monitor.Printable(c.Database), User: monitor.Printable(c.User), Application: monitor.Printable(c.ApplicationName),
			Addr: c.Addr, TLS: c.TLS, ConnectedAt: c.ConnectTime, State: c.State, Wait: c.Wait.Seconds(), Backend: c.ServerProcessID,
			Pinned: c.Pinned, Channels: c.Channels, Lag: c.Lag, Queries: c.Queries, Notifies: c.Notifies,
		})
	}
	return map[string]any{"clients": rows, "total": len(found)}, nil
}

func (s *Site) channels(r *http.Request) (any, error) {
	p := readParameters(r, "search", "limit")
	limit := p.limit(defaultRows, mostRows)
	if p.err != nil {
		return nil, p.err
	}
	found := slices.DeleteFunc(s.Monitor.Router.Channels(), func(c fanout.ChannelStats) bool { return !mentions(p.Get("search"), c.Database, c.Name) })
	slices.SortStableFunc(found, func(a, b fanout.ChannelStats) int {
		return cmp.Or(cmp.Compare(b.Subscribers, a.Subscribers), cmp.Compare(b.Notifications, a.Notifications))
	})
	rows := []channel{}
	for _, c := range found[:min(len(found), limit)] {
		rows = append(rows, channel{monitor.Printable(c.Database), monitor.Printable(c.Name), c.Subscribers, c.Notifications, c.QueuedBytes, s.Monitor.Router.Rate(c.Database, c.Name)})
	}
	return map[string]any{"channels": rows, "total": len(found)}, nil
}
