package pool

import (
	"cmp"
	"slices"
	"time"
)

// Opening a backend costs as much as a hundred short queries, so busy pools must not take each other's at every turn.
const (
	// grace is how long a backend must have been idle to be closed for another pool.
	grace = 50 * time.Millisecond
	// starvation is how long a pool waits before a larger pool gives up a busy backend for it.
	starvation = 250 * time.Millisecond
	// turn is how long that backend serves its own pool first. For a client that has
	// waited for longWait, or a quarter of its timeout, a turn is only as long as starvation.
	turn, longWait = time.Second, 5 * time.Second
)

// The scopes of a pool's limits.
const (
	ofDatabase = iota
	ofUser
	ofProcess
)

// limit counts the connections of the pools that share it.
type limit struct {
	scope int
	name  string
	pools map[*Pool]struct{}

	max           int // 0 is none
	ceiling       int // at which Postgres has lately refused one more, or 0
	open, closing int
	reserved      int // those among open that belong to no pool
	emptyLanes    int // those that have workers and no backend
	totals        Totals
}

func (l *limit) exceeded() bool { return l.max > 0 && l.open-l.closing > l.max-l.kept() }

// fullLimit returns the narrowest limit that has no room, or nil.
func (p *Pool) fullLimit() *limit {
	for _, l := range p.limits {
		if l.fullFor(p) {
			return l
		}
	}
	return nil
}

// block records what holds the pool up; nil is nothing.
func (p *Pool) block(by *limit) {
	switch s := p.set; {
	case by != nil && p.blockedBy == nil:
		s.blocked = append(s.blocked, p)
	case by == nil && p.blockedBy != nil:
		s.blocked = slices.DeleteFunc(s.blocked, func(other *Pool) bool { return other == p })
	}
	if p.blockedBy = by; by != nil && !p.set.rechecking {
		p.set.rechecking = true
		time.AfterFunc(grace/2, func() {
			p.set.update(func(now time.Time, g *Grants) {
				p.set.rechecking = false
				p.set.unblock(now, g)
			})
		})
	}
}

// unblock lets the pools that were held up try again, the smallest first, then the longest waiting.
func (s *Set) unblock(now time.Time, g *Grants) {
	if len(s.blocked) == 0 {
		return
	}
	for _, p := range slices.SortedFunc(slices.Values(s.blocked), func(a, b *Pool) int {
		return cmp.Or(cmp.Compare(a.open, b.open), cmp.Compare(b.waiters.longestWait(now), a.waiters.longestWait(now)))
	}) {
		p.dispatch(now, g)
	}
}

// closeIdlest closes the longest idle backend under a limit, and reports whether one had been idle since before that time.
func (s *Set) closeIdlest(l *limit, since time.Time) bool {
	var idlest *Pool
	for p := range l.pools {
		if len(p.idle) > 0 && !p.idle[0].since.After(since) && !p.hasLastWayIn() && (idlest == nil || p.idle[0].since.Before(idlest.idle[0].since)) {
			idlest = p
		}
	}
	if idlest != nil {
		idlest.close(idlest.takeIdle(0))
	}
	return idlest != nil
}

// owesAnother reports whether a backend of this age that p frees should make room for another pool's.
func (p *Pool) owesAnother(now time.Time, age time.Duration) bool {
	if len(p.set.blocked) == 0 || age < starvation || p.hasLastWayIn() {
		return false
	}
	starving := 0
	for _, other := range p.set.blocked {
		l, waited := other.blockedBy, other.waiters.longestWait(now)
		if p.limits[l.scope] != l || other.open >= p.open-p.closing || waited < starvation {
			continue
		}
		if age < turn && waited < min(longWait, other.settings.WaitTimeout/4) {
			continue
		}
		if starving++; starving > l.closing {
			return true
		}
	}
	return false
}
