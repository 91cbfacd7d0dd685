package pool

import "time"

// A job's lease ends unless its worker gets a backend in time, and a full pool can keep it waiting for longer than that.
// So a pool with workers among its clients has a lane: a second, small pool on the same source, which serves a worker
// whenever the first would make it wait. It counts against the same limits, which keep a place for its first backend.

const (
	laneSize = 2
	// Of any limit, one place in this many may be kept for lanes.
	laneShare = 4
)

// JoinLane lets a client that has joined the pool use its lane. Call it before the first Acquire.
func (p *Pool) JoinLane(c *Client) {
	p.update(func() {
		if p.lane == nil {
			p.lane = p.newPart(p.source)
			p.lane.main = p
			p.lane.configure(p.settings)
		}
		c.mayUseLane = true
		p.lane.workers++
		p.lane.keepPlace()
	})
}

// LeaveLane undoes JoinLane, if there was one.
func (p *Pool) LeaveLane(c *Client) {
	if c.mayUseLane {
		p.update(func() {
			p.lane.workers--
			p.lane.keepPlace()
		})
	}
}

// updateParts is update for a change that concerns them all.
func (p *Pool) updateParts(change func(*Pool)) {
	p.set.update(func(now time.Time, g *Grants) {
		for _, part := range p.parts() {
			change(part)
			part.prune(now)
		}
		p.set.unblock(now, g)
		for _, part := range p.parts() {
			part.dispatch(now, g)
		}
	})
}

// openWithLane counts the backends of a pool and its lane, given either.
func (p *Pool) openWithLane() int {
	switch {
	case p.main != nil:
		return p.open + p.main.open
	case p.lane != nil:
		return p.open + p.lane.open
	}
	return p.open
}

// routeFor returns where a client is to get its backend.
func (p *Pool) routeFor(c *Client, now time.Time) *Pool {
	if !c.mayUseLane || p.lastFree(now) >= 0 || p.opensOneForNextWaiter(now) {
		return p
	}
	if lane := p.lane; lane.open > lane.closing || lane.fullLimit() == nil && !now.Before(lane.notBefore) {
		return lane
	}
	return p
}

func (p *Pool) opensOneForNextWaiter(now time.Time) bool {
	hasRoom := p.open < p.settings.Size && p.fullLimit() == nil
	return hasRoom && p.waiters.length <= p.opening && p.opening < maxOpening && p.failure == nil && !now.Before(p.notBefore)
}

// keepPlace tells the limits whether a lane needs a place kept, which is while it has workers and no backend.
func (p *Pool) keepPlace() {
	needed := p.workers > 0 && p.open == 0
	if needed == p.hasPlaceKept {
		return
	}
	p.hasPlaceKept = needed
	for _, l := range p.limits {
		if needed {
			l.emptyLanes++
		} else {
			l.emptyLanes--
		}
	}
}

// kept is how many places under the limit only an empty lane may fill.
func (l *limit) kept() int { return min(l.emptyLanes, l.max/laneShare) }

// fullFor reports whether the limit keeps that pool from growing.
func (l *limit) fullFor(p *Pool) bool {
	most := l.max - l.kept()
	if p.hasPlaceKept {
		most = l.max
	}
	if p.hasPlaceKept && l.scope == ofProcess && l.kept() > 0 {
		most = p.set.allowed // the other pools may have filled its place before it had workers
	}
	return l.max > 0 && l.open >= most || l.ceiling > 0 && l.open >= l.ceiling
}

// giveUpLane sends the waiters of a lane that cannot open a backend to the main pool, which may still have some.
func (p *Pool) giveUpLane(now time.Time, g *Grants) {
	p.rest(reopenDelay, now)
	for c := p.waiters.first; c != nil; c = p.waiters.first {
		p.waiters.remove(c)
		p.main.enqueue(c, now)
	}
	p.main.dispatch(now, g)
}
