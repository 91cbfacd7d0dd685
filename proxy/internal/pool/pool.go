package pool

import (
	"context"
	"slices"
	"time"

	"github.com/pgherald/pgherald/internal/poolconfig"
)

// Settings govern one pool, as InForce returns them. Pools that share a database or a role must agree on its limit.
type Settings = poolconfig.Settings

// Source is where a pool's backends come from.
type Source interface {
	// Open connects b. The owner is nil unless it has demanded a fresh backend.
	Open(ctx context.Context, b *Backend, owner Owner) (Conn, error)
	// Forget says that the next backend may differ from all before it. It runs under the set's lock.
	Forget()
	// KeyCheck returns what tries the role's key without opening a backend, or nil if there is no key. It runs under the set's lock.
	KeyCheck() func(context.Context) error
	// TimedOut returns the error for so many clients that have waited too long.
	TimedOut(clients int) error
}

// Conn is an open backend.
type Conn interface {
	// Close returns once the backend no longer takes a slot in Postgres.
	Close()
}

// Backend is a connection's place in a pool.
type Backend struct {
	// Conn is set before anyone gets the backend, and never changes.
	Conn Conn

	pool       *Pool // which may be a lane
	number     uint64
	generation int // 0 once it must not be used again
	opened     time.Time
	since      time.Time // it was last taken or released
	used       bool      // until then it does not age, or a short Lifetime would replace it over and over
	tag        any
	heldFor    *Client // while it is idle, for a moment
}

// Pool holds the backends of one database and role.
type Pool struct {
	set    *Set
	source Source
	limits [3]*limit // indexed by scope

	// The rest is guarded by the set's lock.
	settings   Settings
	paused     bool
	generation int // backends of an earlier one are closed when they are free
	clients    int
	all        map[*Backend]struct{} // all but those that are opening
	idle       []*Backend            // the most recently used is last
	// open counts all backends, among them those that are opening or closing.
	open, opening, closing int
	waiters                queue
	timer                  *time.Timer // runs while there are waiters
	blockedBy              *limit      // keeps it from opening a backend for a waiter
	failure                error       // of the latest attempt to open one
	notBefore              time.Time   // of the next
	retries                int         // an attempt that began before the latest says nothing of the key
	checkingKey            bool
	keyChecked             time.Time
	trial                  trial
	backstopped            bool // endHolds will run
	// unwelcome is set from the loss or refusal of a backend until a client gets one.
	// Whoever has terminated the backends may want to drop the database, so none is opened unasked.
	unwelcome bool

	branches []*Pool
	lopped   error // why this branch serves no more

	// See lane.go.
	lane         *Pool // nil until a worker joins
	main         *Pool // nil unless this is a lane
	workers      int   // the clients that may use this lane
	hasPlaceKept bool
}

// Join counts a client, which keeps the pool from being removed until Leave.
func (p *Pool) Join() {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	p.clients++
}

// Leave undoes Join.
func (p *Pool) Leave() {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	p.clients--
}

// Acquire returns a backend, or nil; then the client's owner is told later.
func (p *Pool) Acquire(c *Client, want Want, g *Grants) *Backend {
	now := quickNow()
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	c.want = want
	p = p.routeFor(c, now)
	c.habit.returned(now)
	// A hold that has just run out is for those who were waiting.
	if i := p.preferredBy(c, now); i >= 0 && (p.waiters.length == 0 || p.idle[i].heldFor == c) {
		p.limits[ofDatabase].totals.Waits.Observe(0)
		return p.assign(p.takeIdle(i), c, now)
	}
	if p.lopped != nil {
		g.add(grant{client: c, err: p.lopped})
		return nil
	}
	p.enqueue(c, now)
	p.dispatch(now, g)
	return nil
}

func (p *Pool) enqueue(c *Client, now time.Time) {
	c.waitsIn = p
	p.waiters.push(c, now)
	if p.timer == nil {
		p.timer = time.AfterFunc(p.nextDeadline(now), p.wake)
	}
}

// preferredBy returns an index into p.idle, or -1 if the client can have none. Beyond its own it prefers one with
// its tag, and then the most recently used, which is warm. In a busy pool it spares those whose clients may be right back.
func (p *Pool) preferredBy(c *Client, now time.Time) int {
	chosen, best := -1, 0
	for i, b := range slices.Backward(p.idle) {
		if b.heldFor == c || c.hadLast(b) && !b.isHeld(now) {
			if c.accepts(b) {
				return i
			}
			continue
		}
		score, recent := 1, p.trial.busy && now.Sub(b.since) < moment
		if c.wantsTagOf(b) {
			score++
		}
		if !recent {
			score += 2
		}
		if (score > best || score == best && recent) && !b.isHeld(now) && c.accepts(b) {
			chosen, best = i, score
		}
	}
	return chosen
}

func (p *Pool) takeIdle(i int) *Backend {
	b := p.idle[i]
	p.idle, b.heldFor = slices.Delete(p.idle, i, i+1), nil
	return b
}

func (p *Pool) assign(b *Backend, c *Client, now time.Time) *Backend {
	b.since, b.used, c.last, p.unwelcome = now, true, b.number, false
	return b
}

// Withdraw ends a client's wait. It is false if that is too late, and its owner will be told.
func (p *Pool) Withdraw(c *Client) bool {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	return c.queued && c.waitsIn.waiters.remove(c)
}

// Release gives a backend back from a client. The tag stands for the state that it is in.
func (p *Pool) Release(b *Backend, c *Client, tag any, g *Grants) {
	p = b.pool
	now := quickNow()
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	p.limits[ofDatabase].totals.Uses.Observe(now.Sub(b.since))
	b.tag = tag
	if p.outworn(b, now) || p.owesAnother(now, now.Sub(b.opened)) {
		p.close(b)
		return
	}
	b.since, p.idle = now, append(p.idle, b)
	p.hold(b, c, now)
	if p.waiters.length > 0 {
		p.dispatch(now, g)
	}
}

// Discard closes a backend in place of Release.
func (p *Pool) Discard(b *Backend) {
	p = b.pool
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	p.limits[ofDatabase].totals.Uses.Observe(quickNow().Sub(b.since))
	p.unwelcome = true
	p.close(b)
}

// Spoil has a backend closed as soon as it is unused. Anyone may call it, at any time.
func (p *Pool) Spoil(b *Backend) {
	p = b.pool
	p.update(func() { b.generation, p.unwelcome = 0, p.unwelcome || slices.Contains(p.idle, b) })
}

// Retire has all present backends closed, each as soon as it is unused.
func (p *Pool) Retire() {
	p.updateParts(func(p *Pool) {
		p.generation++
		p.notBefore = time.Time{}
		p.source.Forget()
	})
}

// Retry has a pool that could not open a backend try again at once.
func (p *Pool) Retry() {
	p.updateParts(func(p *Pool) {
		p.notBefore, p.failure, p.unwelcome = time.Time{}, nil, false
		p.retries++
	})
}

// Pause makes clients wait and closes backends as they become free, or ends that.
func (p *Pool) Pause(paused bool) {
	p.updateParts(func(p *Pool) { p.paused, p.notBefore = paused, time.Time{} })
}

// Configure applies new settings.
func (p *Pool) Configure(settings Settings) {
	p.updateParts(func(p *Pool) {
		if p.configure(settings); p.timer != nil && p.timer.Stop() {
			p.timer.Reset(0) // it finds the first waiter's new deadline
		}
	})
}

func (p *Pool) configure(settings Settings) {
	if p.main != nil {
		settings.Size, settings.MinSize, settings.ReserveSize = laneSize, 0, 0
	}
	p.settings, p.limits[ofDatabase].max, p.limits[ofUser].max = settings, settings.MaxDatabaseBackends, settings.MaxRoleBackends
}

// update makes a change, and then all that follows from it.
func (p *Pool) update(change func()) {
	p.set.update(func(now time.Time, g *Grants) {
		change()
		p.prune(now)
		p.set.unblock(now, g) // first, since they have been waiting for room
		p.dispatch(now, g)
	})
}

// dispatch gives idle backends to waiters, and opens backends for the rest.
func (p *Pool) dispatch(now time.Time, g *Grants) {
	for p.waiters.length > 0 {
		free := p.lastFree(now)
		if free < 0 {
			break
		}
		c := p.waiters.popFor(p.idle[free])
		switch i := p.preferredBy(c, now); {
		case i >= 0:
			p.grant(p.takeIdle(i), c, now, g)
		case p.open < p.settings.Size && p.fullLimit() == nil:
			// Postgres may refuse the new one, and connected clients then still need the others.
			p.count(1, 0)
			p.startOpening(nil, c)
		default:
			p.replace(p.takeIdle(0), c)
		}
	}
	p.grow(now)
}

func (p *Pool) grant(b *Backend, c *Client, now time.Time, g *Grants) {
	p.limits[ofDatabase].totals.Waits.Observe(now.Sub(c.since))
	g.add(grant{client: c, backend: p.assign(b, c, now)})
}

// nextDeadline is the time until the first waiter may use the reserve, or has waited too long.
func (p *Pool) nextDeadline(now time.Time) time.Duration {
	waited := p.waiters.longestWait(now)
	if p.settings.ReserveSize > 0 && waited < p.settings.ReserveTimeout {
		return min(p.settings.ReserveTimeout, p.settings.WaitTimeout) - waited
	}
	return p.settings.WaitTimeout - waited
}

func (p *Pool) wake() {
	var expired []*Client
	p.update(func() {
		now := time.Now()
		for c := p.waiters.first; c != nil && now.Sub(c.since) >= p.settings.WaitTimeout; c = p.waiters.first {
			p.waiters.remove(c)
			expired = append(expired, c)
		}
		if p.timer = nil; p.waiters.length > 0 {
			p.timer = time.AfterFunc(p.nextDeadline(now), p.wake)
		}
	})
	if len(expired) == 0 {
		return
	}
	err := p.source.TimedOut(len(expired))
	for _, c := range expired {
		c.Owner.Granted(nil, err)
	}
}

var epoch = time.Now()

// quickNow reads only the monotonic clock, which halves the cost of time.Now.
func quickNow() time.Time { return epoch.Add(time.Since(epoch)) }
