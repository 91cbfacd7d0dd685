package pool

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/upstream"
)

const (
	// maxOpening bounds the backends that one pool opens at a time for whoever waits.
	maxOpening = 4
	// reopenDelay is the pause after a failure to open a backend.
	reopenDelay = time.Second
	// awayDelay is that pause while Postgres is away, and staleKeyDelay while it refuses the password.
	awayDelay, staleKeyDelay = 200 * time.Millisecond, 10 * time.Second
	// keyCheckLasts is how long a key that has worked is taken to be good.
	keyCheckLasts = time.Second
)

// grow opens the backends that are called for and allowed.
func (p *Pool) grow(now time.Time) {
	var obstacle *limit
	for p.wantsAnother(now) && obstacle == nil {
		if obstacle = p.fullLimit(); obstacle == nil {
			p.count(1, 0)
			p.startOpening(nil, p.popFresh())
		}
	}
	if p.waiters.length <= p.opening {
		obstacle = nil // MinSize displaces nothing
	}
	if p.block(obstacle); obstacle != nil && obstacle.closing == 0 && !p.set.closeIdlest(obstacle, now.Add(-grace)) && obstacle.scope == ofProcess {
		p.set.signalShortage()
	}
}

func (p *Pool) wantsAnother(now time.Time) bool {
	if p.paused || p.opening >= maxOpening || p.open >= p.size(now) || now.Before(p.notBefore) || p.set.life.Err() != nil {
		return false
	}
	if p.failure != nil && p.opening > 0 {
		return false // one is enough to find out whether that has passed
	}
	return p.opening < p.waiters.length || p.waiters.length > 0 && p.waiters.first.want.Fresh || p.clients > 0 && p.open < p.minSize()
}

// minSize is at least 1 for clients that have logged in with a password: once that
// changes, no backend can be opened for them.
func (p *Pool) minSize() int {
	budget := p.set.budget
	switch {
	case p.settings.MinSize > 0 || p.clients == 0:
	case p.unwelcome && p.open == 0:
	case budget.max > 0 && budget.open-p.open >= budget.max/2: // many idle pools must not fill the budget
	case p.source.KeyCheck() != nil:
		return 1
	}
	return p.settings.MinSize
}

func (p *Pool) size(now time.Time) int {
	if p.waiters.length > 0 && p.waiters.longestWait(now) >= p.settings.ReserveTimeout {
		return p.settings.Size + p.settings.ReserveSize
	}
	return p.settings.Size
}

func (p *Pool) popFresh() *Client {
	c := p.waiters.first
	if c == nil || !c.want.Fresh {
		return nil
	}
	p.waiters.remove(c)
	return c
}

func (p *Pool) count(open, closing int) {
	p.open, p.closing = p.open+open, p.closing+closing
	for _, l := range p.limits {
		l.open, l.closing = l.open+open, l.closing+closing
	}
	p.keepPlace()
	if p.openWithLane() == 0 {
		p.source.Forget() // Postgres may be another by the time there is a backend again
	}
}

// replace opens a backend for c in the place of old.
func (p *Pool) replace(old *Backend, c *Client) {
	delete(p.all, old)
	p.startOpening(old, c)
}

// startOpening fills a place that has been counted. Either argument may be nil.
func (p *Pool) startOpening(old *Backend, demander *Client) {
	p.opening++
	p.set.numbered++
	b := &Backend{pool: p, number: p.set.numbered, generation: p.generation, opened: time.Now()}
	retries := p.retries
	p.set.background.Go(func() {
		if old != nil {
			old.Conn.Close()
		}
		var owner Owner
		if demander != nil {
			owner = demander.Owner
		}
		conn, err := p.source.Open(p.set.life, b, owner)
		p.set.update(func(now time.Time, g *Grants) {
			switch p.opening--; {
			case err == nil:
				b.Conn = conn
				p.admit(b, demander, now, g)
			case retries != p.retries && demander == nil:
				p.count(-1, 0) // dispatch tries again
			default:
				p.fail(err, demander, now, g)
			}
			p.dispatch(now, g)
			p.set.unblock(now, g)
		})
	})
}

func (p *Pool) admit(b *Backend, demander *Client, now time.Time, g *Grants) {
	p.all[b], p.failure, p.notBefore = struct{}{}, nil, time.Time{}
	switch {
	case demander != nil:
		p.grant(b, demander, now, g)
	case p.unusable(b):
		p.close(b)
	default:
		b.since, p.idle = now, append(p.idle, b)
	}
}

// fail lets the waiters wait on if that can help, and refuses them otherwise.
func (p *Pool) fail(err error, demander *Client, now time.Time, g *Grants) {
	p.count(-1, 0)
	p.unwelcome = true
	if demander != nil {
		g.add(grant{client: demander, err: err})
		return
	}
	p.failure = err
	if l := p.limitBehind(err); l != nil && l.open > 0 {
		l.ceiling = l.open
		return
	}
	// Waiters can have the backends that exist.
	switch some := p.open > p.opening+p.closing; {
	case upstream.IsAway(err):
		p.rest(awayDelay, now)
		return
	case some && isStaleKey(err):
		p.rest(staleKeyDelay, now)
		return
	case some && !IsPermanent(err), p.waiters.length == 0:
		p.rest(reopenDelay, now)
		return
	case p.main != nil:
		p.giveUpLane(now, g)
		return
	}
	p.refuseAll(err, g)
}

func (p *Pool) rest(length time.Duration, now time.Time) {
	p.notBefore = now.Add(length)
	time.AfterFunc(length, func() { p.update(func() {}) })
}

// irreplaceable reports whether the pool's clients have only the backends that
// exist, since the role's password has changed and nobody has logged in with the new one.
func (p *Pool) irreplaceable() bool {
	return p.failure != nil && p.clients > 0 && isStaleKey(p.failure)
}

// canSpareOne reports whether an old backend may go. The last that clients have
// goes only once the key has been tried: a changed password shows no other way.
func (p *Pool) canSpareOne(now time.Time) bool {
	if p.irreplaceable() {
		return false
	}
	if p.clients == 0 || p.open-p.closing-p.opening > 1 || now.Sub(p.keyChecked) < keyCheckLasts {
		return true
	}
	check := p.source.KeyCheck()
	if check != nil && !p.checkingKey {
		p.checkingKey = true
		retries := p.retries
		p.set.background.Go(func() {
			err := check(p.set.life)
			p.update(func() {
				if p.checkingKey, p.keyChecked = false, time.Now(); isStaleKey(err) && retries == p.retries {
					p.failure = err
				}
			})
		})
	}
	return check == nil
}

func (p *Pool) hasLastWayIn() bool { return p.open-p.closing == 1 && p.irreplaceable() }

// isStaleKey reports whether Postgres no longer admits the role as it did, which ends none of the sessions that it has.
func isStaleKey(err error) bool { return upstream.IsRefusal(err) }

// limitBehind returns the limit that corresponds to the one for which Postgres has refused a connection, or nil.
func (p *Pool) limitBehind(err error) *limit {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	switch {
	case !refused || refusal.Code != "53300":
		return nil
	case refusal.Routine == "InitializeSessionUserId":
		return p.limits[ofUser]
	case refusal.Routine == "CheckMyDatabase":
		return p.limits[ofDatabase]
	}
	return p.limits[ofProcess]
}

// IsPermanent reports whether Postgres has refused the role or the database, rather than this attempt.
func IsPermanent(err error) bool {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	return refused && (strings.HasPrefix(refusal.Code, "28") || slices.Contains([]string{"3D000", "42501", "55000"}, refusal.Code))
}

func (p *Pool) unusable(b *Backend) bool {
	return b.generation != p.generation || p.paused || p.lopped != nil || p.set.life.Err() != nil
}

func (p *Pool) outworn(b *Backend, now time.Time) bool {
	return p.unusable(b) || b.used && now.Sub(b.opened) > p.settings.Lifetime && p.canSpareOne(now) ||
		p.open-p.closing > p.settings.Size+p.settings.ReserveSize ||
		slices.ContainsFunc(p.limits[:], (*limit).exceeded) && now.Sub(b.opened) > turn && !p.hasLastWayIn()
}

// prune closes the idle backends that should go.
func (p *Pool) prune(now time.Time) {
	p.idle = slices.DeleteFunc(p.idle, func(b *Backend) bool {
		goes := p.outworn(b, now) || now.Sub(b.since) > p.settings.IdleTimeout && p.open-p.closing > p.minSize() && p.canSpareOne(now)
		if goes {
			p.close(b)
		}
		return goes
	})
}

// close ends a backend that is neither idle nor in use any more.
func (p *Pool) close(b *Backend) {
	p.count(0, 1)
	p.set.background.Go(func() {
		b.Conn.Close()
		p.update(func() {
			delete(p.all, b)
			if p.count(-1, -1); p.open == 0 {
				p.notBefore = time.Time{} // there is nothing left to wait for
			}
		})
	})
}
