package pool

import (
	"context"
	"sync"
	"time"
)

// spare is the part of the budget that pools leave free, so that a login's look-up or a first LISTEN does not wait for a transaction to end.
const spare = 2

// SetBudget bounds the backends and the reserved connections together. 0 is no bound.
func (s *Set) SetBudget(connections int) {
	s.update(func(now time.Time, g *Grants) {
		if s.allowed, s.budget.max = connections, 0; connections > 0 {
			s.budget.max = max(1, connections-spare)
		}
		s.shed()
		s.unblock(now, g)
	})
}

// Reserve waits for room for a connection that belongs to no pool. Idle backends make way for it, and then those that are released.
func (s *Set) Reserve(ctx context.Context) (release func(), err error) {
	err = s.await(ctx, func() bool {
		room := s.allowed == 0 || s.budget.open < s.allowed
		if room {
			s.budget.open++
			s.budget.reserved++
		}
		if s.shed(); !room && s.budget.closing == 0 && !s.closeIdlest(s.budget, time.Now()) {
			s.signalShortage()
		}
		return room
	})
	if err != nil {
		return nil, err
	}
	return sync.OnceFunc(func() {
		s.update(func(now time.Time, g *Grants) {
			s.budget.open--
			s.budget.reserved--
			s.unblock(now, g)
		})
	}), nil
}

// Shortage signals that someone waits for the budget and no backend is idle, so that reserved connections should make way if they can.
func (s *Set) Shortage() <-chan struct{} { return s.short }

func (s *Set) signalShortage() {
	select {
	case s.short <- struct{}{}:
	default:
	}
}

// shed spares a backend that is only between two queries: that one goes when its turn is over.
func (s *Set) shed() {
	for s.budget.exceeded() && s.closeIdlest(s.budget, time.Now().Add(-grace)) {
	}
}

// MakeRoom is for when Postgres has refused a reserved connection for lack of
// slots. It closes the longest idle backend, and keeps the pools from taking its place for a moment.
func (s *Set) MakeRoom() {
	s.update(func(time.Time, *Grants) {
		if s.closeIdlest(s.budget, time.Now()) {
			s.budget.ceiling = max(1, s.budget.open-s.budget.closing-1) // without the one that was refused
		} else {
			s.signalShortage()
		}
	})
	ctx, cancel := context.WithTimeout(s.life, time.Second)
	defer cancel()
	_ = s.await(ctx, func() bool { return s.budget.closing == 0 }) // the caller tries again either way
}

// Usage counts the connections under the budget.
func (s *Set) Usage() (pooled, reserved int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.budget.open - s.budget.reserved, s.budget.reserved
}
