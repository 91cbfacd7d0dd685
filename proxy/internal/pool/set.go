package pool

import (
	"context"
	"sync"
	"time"
)

// Set holds the pools of a process.
type Set struct {
	life       context.Context
	end        context.CancelFunc
	background sync.WaitGroup // opens and closes backends
	short      chan struct{}

	mu         sync.Mutex // guards the rest, and the pools
	budget     *limit     // has all pools
	named      [ofProcess]map[string]*limit
	allowed    int // to all connections together, or 0
	blocked    []*Pool
	rechecking bool // a timer will look at the blocked pools
	numbered   uint64
	changed    chan struct{} // if not nil, it is closed at the next update
}

// NewSet returns a set without pools, which opens backends until ctx ends.
func NewSet(ctx context.Context) *Set {
	s := &Set{budget: &limit{scope: ofProcess, pools: map[*Pool]struct{}{}}, named: [...]map[string]*limit{{}, {}}}
	s.short = make(chan struct{}, 1)
	s.life, s.end = context.WithCancel(ctx)
	return s
}

// Add returns a new pool. The names say whose limits it shares.
func (s *Set) Add(database, user string, source Source, settings Settings, paused bool) *Pool {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &Pool{set: s, source: source, paused: paused, generation: 1, all: map[*Backend]struct{}{}}
	p.limits = [...]*limit{s.limitNamed(ofDatabase, database), s.limitNamed(ofUser, user), s.budget}
	for _, l := range p.limits {
		l.pools[p] = struct{}{}
	}
	p.configure(settings)
	return p
}

func (s *Set) limitNamed(scope int, name string) *limit {
	if s.named[scope][name] == nil {
		s.named[scope][name] = &limit{scope: scope, name: name, pools: map[*Pool]struct{}{}}
	}
	return s.named[scope][name]
}

// RemoveIfUnused takes the pool out of its set if it has neither clients nor backends.
func (p *Pool) RemoveIfUnused() bool {
	p.set.mu.Lock()
	defer p.set.mu.Unlock()
	if p.clients > 0 || p.openInParts() > 0 {
		return false
	}
	for _, part := range p.parts() {
		part.leaveSet()
	}
	for _, l := range p.limits {
		if len(l.pools) == 0 && l.scope != ofProcess {
			delete(p.set.named[l.scope], l.name)
		}
	}
	return true
}

// Tend does what is due by the clock. Call it about once a second.
func (s *Set) Tend() {
	s.update(func(now time.Time, g *Grants) {
		for p := range s.budget.pools {
			for _, l := range p.limits {
				l.ceiling = 0
			}
			p.prune(now)
		}
		s.unblock(now, g)
		for p := range s.budget.pools {
			p.dispatch(now, g)
		}
	})
}

// Close returns once the backends are closed. None may be in use.
func (s *Set) Close() {
	s.end()
	s.Tend()
	s.background.Wait()
}

func (s *Set) update(change func(now time.Time, g *Grants)) {
	var g Grants
	s.mu.Lock()
	if change(time.Now(), &g); s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
	s.mu.Unlock()
	g.Deliver()
}

// await returns once done, which runs under the lock, is true.
func (s *Set) await(ctx context.Context, done func() bool) error {
	for {
		s.mu.Lock()
		if done() {
			s.mu.Unlock()
			return nil
		}
		if s.changed == nil {
			s.changed = make(chan struct{})
		}
		changed := s.changed
		s.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// AwaitEmpty returns when the pool has no backend, or is not paused.
func (p *Pool) AwaitEmpty(ctx context.Context) error {
	return p.set.await(ctx, func() bool { return p.openInParts() == 0 || !p.paused })
}
