package proxy

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/puddle/v2"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/session"
	"github.com/pgherald/pgherald/wire"
)

const (
	// maxOpening bounds the backends that one pool opens at a time.
	maxOpening = 4
	// reopenDelay is the pause after Postgres has refused one more backend to a pool that has some.
	reopenDelay = time.Second
)

// pool holds the backends of one (database, role). Puddle keeps them; who gets
// one, and when another is opened, is decided here, because a client must wait
// without a goroutine and the limits can be reloaded and span pools.
type pool struct {
	database *database
	user     string
	shared   session.Shared
	backends *puddle.Pool[*backend]

	// The rest is guarded by the database's lock.
	settings   PoolSettings
	identity   auth.Identity // of the latest login
	generation int           // backends of an earlier one are closed when they are free
	clients    int
	all        map[*backend]struct{}
	// open counts all backends, among them those that are opening, closing or idle.
	open, opening, closing, idle int
	notBefore                    time.Time // of the next attempt to open one
	waiters                      queue
	timer                        *time.Timer // for the first waiter
}

func newPool(d *database, user string) (p *pool, err error) {
	p = &pool{database: d, user: user, settings: d.server.settings.Load().of(d.name, user), all: map[*backend]struct{}{}}
	p.backends, err = puddle.NewPool(&puddle.Config[*backend]{Constructor: p.connect, Destructor: (*backend).close, MaxSize: math.MaxInt32})
	return p, err
}

func (p *pool) leave() {
	p.database.mu.Lock()
	defer p.database.mu.Unlock()
	p.clients--
}

// acquire returns a backend, or queues c and returns nil.
func (p *pool) acquire(c *client, g *grants) *backend {
	d, now := p.database, quickNow()
	d.mu.Lock()
	defer d.mu.Unlock()
	if p.idle > 0 && p.waiters.length == 0 && !d.paused.Load() {
		return p.takeIdle(now)
	}
	p.waiters.push(c, now)
	if p.timer == nil {
		p.timer = time.AfterFunc(p.settings.WaitTimeout, p.expireWaiters)
	}
	p.dispatch(now, g)
	return nil
}

func (p *pool) takeIdle(now time.Time) *backend {
	// It cannot fail: one is idle, and puddle is asked only under our lock.
	resource, _ := p.backends.TryAcquire(context.Background())
	p.idle--
	p.database.counters.assignments++
	b := resource.Value()
	b.resource, b.taken = resource, now
	return b
}

func (p *pool) withdraw(c *client) bool {
	p.database.mu.Lock()
	defer p.database.mu.Unlock()
	return p.waiters.remove(c)
}

func (p *pool) exhausted() bool {
	p.database.mu.Lock()
	defer p.database.mu.Unlock()
	return p.idle <= 0 && (p.open+p.waiters.length-p.opening >= p.settings.Size || p.database.full(p))
}

func (p *pool) contended() bool {
	d := p.database
	d.mu.Lock()
	defer d.mu.Unlock()
	return p.waiters.length > 0 || d.paused.Load() || d.owesAnother(p, quickNow())
}

func (p *pool) release(b *backend, fate session.Fate, g *grants) {
	d, now := p.database, quickNow()
	b.statements.Store(int32(b.state.Statements()))
	d.mu.Lock()
	defer d.mu.Unlock()
	d.counters.transactionTime += now.Sub(b.taken)
	if fate != session.Reuse || p.outworn(b, now) || d.owesAnother(p, now) {
		p.destroy(b.resource, fate)
		return
	}
	b.resource.Release()
	if p.idle++; p.waiters.length > 0 {
		p.dispatch(now, g)
	}
}

func (p *pool) outworn(b *backend, now time.Time) bool {
	return b.dead.Load() || b.generation != p.generation || now.Sub(b.connected) > p.settings.Lifetime ||
		p.open-p.closing > p.settings.Size || p.database.paused.Load() || p.database.server.life.Err() != nil
}

func (p *pool) destroy(resource *puddle.Resource[*backend], fate session.Fate) {
	resource.Value().fate = fate
	p.closing++
	p.database.server.background.Add(1)
	resource.Destroy()
}

func (p *pool) closed(b *backend) {
	p.database.update(func() {
		delete(p.all, b)
		p.closing--
		if p.open--; p.open == 0 {
			p.shared.Forget() // Postgres may be another by the time there is a backend again
		}
	})
}

// prune closes idle backends that should go, and the longest idle ones up to atLeast.
func (p *pool) prune(now time.Time, atLeast int) {
	if p.idle <= 0 {
		return
	}
	idle := p.backends.AcquireAllIdle()
	slices.SortFunc(idle, func(a, b *puddle.Resource[*backend]) int { return int(b.IdleDuration() - a.IdleDuration()) })
	for i, resource := range idle {
		if i < atLeast || p.outworn(resource.Value(), now) || resource.IdleDuration() > p.settings.IdleTimeout {
			p.idle--
			p.destroy(resource, session.Discard)
		} else {
			resource.ReleaseUnused()
		}
	}
}

// dispatch gives idle backends to waiters, and opens backends for the rest.
func (p *pool) dispatch(now time.Time, g *grants) {
	d := p.database
	if d.paused.Load() || d.server.life.Err() != nil {
		return
	}
	for p.idle > 0 && p.waiters.length > 0 {
		c := p.waiters.first
		d.counters.waitTime += now.Sub(c.since)
		p.waiters.remove(c)
		g.add(grant{client: c, backend: p.takeIdle(now)})
	}
	for p.opening < min(p.waiters.length, maxOpening) && p.open < p.settings.Size && !now.Before(p.notBefore) {
		if d.full(p) {
			d.makeRoom(now)
			return
		}
		p.open++
		p.opening++
		d.server.background.Go(p.openBackend)
	}
}

func (p *pool) openBackend() {
	d := p.database
	// Puddle puts the backend among the idle ones without our lock, so p.idle can be too low for a moment, never too high.
	err := p.backends.CreateResource(d.server.life)
	if err != nil && d.server.life.Err() == nil {
		d.server.log.Warn("cannot open a backend", "database", d.name, "user", p.user, "error", err)
	}
	var refused grants
	d.update(func() {
		if p.opening--; err == nil {
			p.idle++
			return
		}
		if p.open--; p.open > p.opening+p.closing && !isPermanent(err) {
			p.notBefore = time.Now().Add(reopenDelay) // the waiters can have the backends that exist
			return
		}
		for c := p.waiters.first; c != nil; c = p.waiters.first {
			p.waiters.remove(c)
			refused.add(grant{client: c, err: err})
		}
	})
	refused.deliver()
}

// isPermanent reports whether Postgres has refused the role or the database, rather than this attempt.
func isPermanent(err error) bool {
	var refusal *pgconn.PgError
	return errors.As(err, &refusal) && (strings.HasPrefix(refusal.Code, "28") || slices.Contains([]string{"3D000", "42501", "55000"}, refusal.Code))
}

func (p *pool) expireWaiters() {
	var expired grants
	p.database.mu.Lock()
	p.timer = nil
	for c := p.waiters.first; c != nil && p.timer == nil; c = p.waiters.first {
		if left := p.settings.WaitTimeout - time.Since(c.since); left > 0 {
			p.timer = time.AfterFunc(left, p.expireWaiters)
		} else {
			p.waiters.remove(c)
			expired.add(grant{client: c, err: p.errWaited()})
		}
	}
	p.database.mu.Unlock()
	if expired.first.client != nil {
		p.database.server.log.Warn("clients timed out waiting for a backend", "database", p.database.name, "user", p.user, "clients", 1+len(expired.rest))
	}
	expired.deliver()
}

func (p *pool) errWaited() error {
	err := wire.Errorf("53300", "timed out after %v waiting for a backend of database %q and role %q", p.settings.WaitTimeout, p.database.name, p.user)
	err.Detail = "The database is paused."
	if !p.database.paused.Load() {
		err.Detail = fmt.Sprintf("The pool has %d of %d backends, and all are in use.", p.open, p.settings.Size)
		err.Hint = "SHOW CLIENTS in the admin console tells who holds them, and why."
	}
	return err
}

var epoch = time.Now()

// quickNow reads only the monotonic clock, which halves the cost of time.Now.
func quickNow() time.Time { return epoch.Add(time.Since(epoch)) }
