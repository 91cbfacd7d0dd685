package web

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/report"
)

const defaultRows, mostRows = 200, 100_000

type client struct {
	ID           uint32    `json:"id"`
	ProcessID    uint32    `json:"pid"`
	Database     string    `json:"database"`
	User         string    `json:"user"`
	Application  string    `json:"application_name"`
	Addr         string    `json:"addr"`
	TLS          string    `json:"tls"`
	ConnectedAt  time.Time `json:"connected_at"`
	State        string    `json:"state"`
	StateSeconds float64   `json:"state_seconds"`
	Wait         float64   `json:"wait_seconds"`
	Backend      uint32    `json:"backend_pid"`
	Pinned       string    `json:"pinned"`
	Channels     int       `json:"channels"`
	Lag          int       `json:"lag_bytes"`
	Queries      uint64    `json:"queries"`
	Notifies     uint64    `json:"notifies"`
}

func describeClient(c report.Client) client {
	return client{
		ID: c.ID, ProcessID: c.ProcessID, Database: monitor.Printable(c.Database), User: monitor.Printable(c.User),
		Application: monitor.Printable(c.ApplicationName), Addr: c.Addr, TLS: c.TLS, ConnectedAt: c.ConnectTime,
		State: stateOf(c), StateSeconds: c.InState.Seconds(), Wait: c.Wait.Seconds(), Backend: c.ServerProcessID,
		Pinned: c.Pinned, Channels: c.Channels, Lag: c.Lag, Queries: c.Queries, Notifies: c.Notifies,
	}
}

func stateOf(c report.Client) string {
	if c.IdleInTransaction {
		return "idle_in_transaction"
	}
	return c.State
}

// mentions takes the texts as the page shows them, where a run of spaces looks like one.
func mentions(search string, texts ...string) bool {
	plain := func(text string) string { return strings.ToLower(strings.Join(strings.Fields(text), " ")) }
	search = plain(search)
	return search == "" || slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(plain(text), search) })
}

func decimal(id uint32) string { return strconv.FormatUint(uint64(id), 10) }

// isPinned leaves out the clients that are meant to keep a backend.
func isPinned(c report.Client) bool {
	return c.Pinned != "" && c.Pinned != "session mode" && c.Pinned != "unpooled"
}

var clientGroups = map[string]func(report.Client) bool{
	"":                    func(report.Client) bool { return true },
	"waiting":             func(c report.Client) bool { return c.State == "waiting" },
	"active":              func(c report.Client) bool { return c.State == "active" },
	"idle_in_transaction": func(c report.Client) bool { return c.IdleInTransaction },
	"pinned":              isPinned,
	"lagging":             func(c report.Client) bool { return c.Lag > 0 },
}

// busySeconds is how long a client has run, waited, or been idle in a transaction.
func (c client) busySeconds() float64 {
	if c.State == "idle" {
		return 0
	}
	return c.StateSeconds
}

// clients puts those that need attention first. Those that hold a backend have mostly been at it longer than those that wait for it.
func (s *Site) clients(r *http.Request) (any, error) {
	p := readParameters(r, "only", "search", "limit")
	limit, inGroup := p.limit(defaultRows, mostRows), clientGroups[p.Get("only")]
	if p.err != nil {
		return nil, p.err
	}
	if inGroup == nil {
		return nil, badRequest("only must be waiting, active, idle_in_transaction, pinned or lagging, got %q", p.Get("only"))
	}
	found, states := []client{}, map[string]int{}
	for _, c := range s.Monitor.Clients() {
		row := describeClient(c)
		name := cmp.Or(row.Application, "unnamed")
		if inGroup(c) && mentions(p.Get("search"), row.Database, row.User, name, row.Addr, decimal(row.ID), decimal(row.Backend)) {
			found = append(found, row)
			states[row.State]++
		}
	}
	slices.SortStableFunc(found, func(a, b client) int {
		return cmp.Or(
			cmp.Compare(int(b.busySeconds()), int(a.busySeconds())), cmp.Compare(b.Lag, a.Lag), cmp.Compare(b.Wait, a.Wait),
			cmp.Compare(b.Pinned, a.Pinned), cmp.Compare(b.Queries, a.Queries))
	})
	return map[string]any{"clients": found[:min(len(found), limit)], "total": len(found), "states": states}, nil
}

func (s *Site) changeClient(r *http.Request) (any, error) {
	act := r.PathValue("action")
	if act != "cancel" && act != "close" {
		return nil, noRoute(r)
	}
	p := readParameters(r, "queries")
	if p.err != nil {
		return nil, p.err
	}
	err := s.stopClient(r, act, p.Get("queries"))
	s.logChange(r, err, "client", r.PathValue("id"))
	return progress{Changed: 1}, err
}

// stopClient spares a later query than the one that the caller saw, if it gives the client's count of queries.
func (s *Site) stopClient(r *http.Request, act, seenQueries string) error {
	clients := s.Monitor.Clients()
	at := slices.IndexFunc(clients, func(c report.Client) bool { return decimal(c.ID) == r.PathValue("id") })
	gone := failure{http.StatusNotFound, fmt.Sprintf("client %s is not connected", r.PathValue("id")), ""}
	if at < 0 {
		return gone
	}
	c := clients[at]
	var found bool
	switch {
	case seenQueries != "" && seenQueries != strconv.FormatUint(c.Queries, 10):
		return failure{http.StatusConflict, "the client has gone on to another query", "Nothing was done. Look at it again."}
	case act == "close":
		found = s.Monitor.Proxy.KillClient(c.ID)
	case c.State == "idle" || c.IdleInTransaction:
		return failure{http.StatusConflict, "the client runs no query", "To end its transaction, close it."}
	default:
		found = s.Monitor.Proxy.CancelClient(r.Context(), c.ID)
	}
	if !found {
		return gone
	}
	return nil
}
