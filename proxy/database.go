package proxy

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/internal/auth"
)

// starvation is how long a pool waits, at a database's limit, before a larger pool gives up a backend for it.
const starvation = 250 * time.Millisecond

// database holds the pools of one database, which share a limit and so a lock.
type database struct {
	server   *Server
	name     string
	paused   atomic.Bool
	counters counters

	mu    sync.Mutex // guards the rest, and the pools
	pools map[string]*pool
	// changed, if not nil, is closed at the next update.
	changed chan struct{}
}

type counters struct {
	transactions, queries, received, sent atomic.Uint64
	// These are guarded by the database's lock.
	assignments               uint64
	transactionTime, waitTime time.Duration
}

func (d *database) join(user string, identity auth.Identity) (p *pool, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if p = d.pools[user]; p == nil {
		if p, err = newPool(d, user); err != nil {
			return nil, err
		}
		d.pools[user] = p
	} else if p.identity.Defaults != identity.Defaults {
		p.retire() // its backends have the defaults of an earlier ALTER ROLE or ALTER DATABASE
	}
	p.identity = identity
	p.clients++
	return p, nil
}

// update makes a change and then everything that follows from it.
func (d *database) update(change func()) {
	var g grants
	d.mu.Lock()
	change()
	now := time.Now()
	// Whoever has waited longest is the first to open a backend.
	pools := slices.SortedFunc(maps.Values(d.pools), func(a, b *pool) int { return int(b.longestWait(now) - a.longestWait(now)) })
	for _, p := range pools {
		p.prune(now, 0)
		p.dispatch(now, &g)
	}
	if d.changed != nil {
		close(d.changed)
		d.changed = nil
	}
	d.mu.Unlock()
	g.deliver()
}

func (p *pool) longestWait(now time.Time) time.Duration {
	if p.waiters.first == nil {
		return 0
	}
	return now.Sub(p.waiters.first.since)
}

func (p *pool) retire() {
	p.generation++
	p.shared.Forget()
	p.prune(time.Now(), 0)
}

// retireBackends closes the backends of the chosen pools, each as soon as it is unused.
func (d *database) retireBackends(chosen func(*pool) bool) {
	d.update(func() {
		for _, p := range d.pools {
			if chosen(p) {
				p.retire()
			}
		}
	})
}

// tend returns the pools that have vanished.
func (d *database) tend() (vanished []*pool) {
	d.update(func() {
		for user, p := range d.pools {
			if p.shared.CheckFunctions(); p.clients == 0 && p.open == 0 {
				vanished = append(vanished, p)
				delete(d.pools, user)
			}
		}
	})
	return vanished
}

func (d *database) checkFunctions() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range d.pools {
		p.shared.CheckFunctions()
	}
}

func (d *database) unused() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.pools) == 0
}

func (d *database) open() (count int) {
	for _, p := range d.pools {
		count += p.open
	}
	return count
}

func (d *database) full(p *pool) bool {
	return p.settings.MaxDatabaseBackends > 0 && d.open() >= p.settings.MaxDatabaseBackends
}

// makeRoom closes an idle backend of any pool, unless one is closing already.
func (d *database) makeRoom(now time.Time) {
	var idlest *pool
	for _, p := range d.pools {
		if p.closing > 0 {
			return
		}
		if idlest == nil || p.idle > idlest.idle {
			idlest = p
		}
	}
	idlest.prune(now, 1)
}

// owesAnother reports whether a backend that p has freed should make room for another pool's.
func (d *database) owesAnother(p *pool, now time.Time) bool {
	if !d.full(p) {
		return false
	}
	for _, other := range d.pools {
		if other == p || other.waiters.length <= other.opening || other.open >= other.settings.Size {
			continue
		}
		if wait := other.longestWait(now); p.waiters.length == 0 || wait > starvation && wait > p.longestWait(now) && other.open < p.open {
			return true
		}
	}
	return false
}

// awaitEmpty returns when the database has no backend, or is no longer paused.
func (d *database) awaitEmpty(ctx context.Context) error {
	for {
		d.mu.Lock()
		if d.changed == nil {
			d.changed = make(chan struct{})
		}
		changed, empty := d.changed, d.open() == 0
		d.mu.Unlock()
		if empty || !d.paused.Load() {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (d *database) allBackends() (backends []*backend) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range d.pools {
		backends = slices.AppendSeq(backends, maps.Keys(p.all))
	}
	return backends
}
