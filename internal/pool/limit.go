package pool

import (
	"cmp"
	"slices"
	"time"
)

// starvation is how long a pool waits, at a shared limit, before a larger pool gives up a backend for it.
const starvation = 250 * time.Millisecond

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
	totals        Totals
}

func (l *limit) full() bool {
	return l.max > 0 && l.open >= l.max || l.ceiling > 0 && l.open >= l.ceiling
}

func (l *limit) exceeded() bool { return l.max > 0 && l.open-l.closing > l.max }

// fullLimit returns the narrowest limit that has no room, or nil.
func (p *Pool) fullLimit() *limit {
	for _, l := range p.limits {
		if l.full() {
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
	p.blockedBy = by
}

// unblock lets the pools that were held up try again, the longest waiting first.
func (s *Set) unblock(now time.Time, g *Grants) {
	if len(s.blocked) == 0 {
		return
	}
	for _, p := range slices.SortedFunc(slices.Values(s.blocked), func(a, b *Pool) int {
		// A pool without a backend has no other way to be served.
		return cmp.Or(cmp.Compare(min(a.open, 1), min(b.open, 1)), cmp.Compare(b.waiters.longestWait(now), a.waiters.longestWait(now)))
	}) {
		p.dispatch(now, g)
	}
}

// closeIdlest closes the longest idle backend under a limit, and reports whether there was one.
func (s *Set) closeIdlest(l *limit) bool {
	var idlest *Pool
	for p := range l.pools {
		if len(p.idle) > 0 && !p.hasLastWayIn() && (idlest == nil || p.idle[0].since.Before(idlest.idle[0].since)) {
			idlest = p
		}
	}
	if idlest != nil {
		idlest.close(idlest.takeIdle(0))
	}
	return idlest != nil
}

// owesAnother reports whether a backend that p frees should make room for another pool's.
func (p *Pool) owesAnother(now time.Time) bool {
	if len(p.set.blocked) == 0 || p.hasLastWayIn() {
		return false
	}
	for _, other := range p.set.blocked {
		if l := other.blockedBy; other == p || p.limits[l.scope] != l || other.waiters.length <= other.opening {
			continue
		}
		wait := other.waiters.longestWait(now)
		if p.waiters.length == 0 || wait > starvation && wait > p.waiters.longestWait(now) && other.open < p.open {
			return true
		}
	}
	return false
}
