package pool

import (
	"slices"
	"time"
)

// A branch is a pool on another server that serves the same clients. It has its trunk's settings and counts against
// the same limits, and whatever is done to the trunk, or asked of it, includes the branch.

// Branch returns a new one.
func (p *Pool) Branch(source Source) *Pool {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	branch := p.newPart(source)
	branch.configure(p.settings)
	p.branches = append(p.branches, branch)
	return branch
}

func (p *Pool) newPart(source Source) *Pool {
	part := &Pool{set: p.set, source: source, limits: p.limits, paused: p.paused, generation: 1, all: map[*Backend]struct{}{}}
	for _, l := range p.limits {
		l.pools[part] = struct{}{}
	}
	return part
}

// parts returns the pool, its lane if it has one, and its branches.
func (p *Pool) parts() []*Pool {
	parts := append([]*Pool{p}, p.branches...)
	if p.lane != nil {
		parts = append(parts, p.lane)
	}
	return parts
}

// openInParts counts the backends of them all.
func (p *Pool) openInParts() (open int) {
	for _, part := range p.parts() {
		open += part.open
	}
	return open
}

// Lop gives the waiters of a branch an error and closes its backends as they become free. Call it until it reports that the branch is gone.
func (p *Pool) Lop(branch *Pool, err error) (gone bool) {
	p.set.update(func(now time.Time, g *Grants) {
		branch.lopped = err
		branch.refuseAll(err, g)
		branch.prune(now)
		if gone = branch.open == 0; gone {
			branch.leaveSet()
			p.branches = slices.DeleteFunc(p.branches, func(other *Pool) bool { return other == branch })
		}
	})
	return gone
}

func (p *Pool) refuseAll(err error, g *Grants) {
	for c := p.waiters.first; c != nil; c = p.waiters.first {
		p.waiters.remove(c)
		g.add(grant{client: c, err: err})
	}
}

func (p *Pool) leaveSet() {
	p.block(nil)
	if p.timer != nil {
		p.timer.Stop()
	}
	for _, l := range p.limits {
		delete(l.pools, p)
	}
}
