package pool

import (
	"time"

	"github.com/pgherald/pgherald/internal/report"
)

// Totals are the counters of a database. They last as long as it has a pool.
type Totals struct {
	Waits, Uses report.Histogram // each assignment of a backend has one of either
}

// Stats is the state of a pool at one moment.
type Stats struct {
	Settings
	Paused                bool
	Clients, Waiting      int // Clients includes Waiting
	Active, Idle, Opening int
	LongestWait           time.Duration
	// BlockedBy names the setting that keeps the pool from growing, if it is one that pools share.
	BlockedBy string
	// Failure is why the latest backend could not be opened, or nil.
	Failure  error
	Database Totals
}

// Stats takes no longer for many clients than for few.
func (p *Pool) Stats() Stats {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	stats := Stats{Settings: p.settings, Paused: p.paused, Clients: p.clients, Failure: p.failure, Database: p.limits[ofDatabase].totals}
	for _, part := range p.parts() {
		stats.Waiting += part.waiters.length
		stats.Active += part.open - part.opening - part.closing - len(part.idle)
		stats.Idle += len(part.idle)
		stats.Opening += part.opening
		stats.LongestWait = max(stats.LongestWait, part.waiters.longestWait(time.Now()))
	}
	if l := p.fullLimit(); l != nil && l.max > 0 && l.open >= l.max-l.kept() {
		stats.BlockedBy = [...]string{"max_db_connections", "max_user_connections", "max_server_connections"}[l.scope]
	}
	return stats
}

// Conns lists the pool's backends, in no order.
func (p *Pool) Conns() (conns []Conn) {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	for _, part := range p.parts() {
		for b := range part.all {
			conns = append(conns, b.Conn)
		}
	}
	return conns
}

// Waiting returns how long the client has been in the queue, if it is.
func (p *Pool) Waiting(c *Client) (time.Duration, bool) {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	return time.Since(c.since), c.queued
}

// Exhausted reports whether an Acquire would have to wait for another client.
func (p *Pool) Exhausted() bool {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	return len(p.idle) == 0 && (p.open+p.waiters.length-p.opening >= p.settings.Size || p.fullLimit() != nil)
}

// Contended reports whether the pool wants its backends back.
func (p *Pool) Contended() bool {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	laneWaits := p.lane != nil && p.lane.waiters.length > 0
	return p.waiters.length > 0 || laneWaits || p.paused || p.owesAnother(quickNow(), turn) || p.set.budget.exceeded()
}
