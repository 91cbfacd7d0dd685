package proxy

// While a role has no backend, an operator's pg_terminate_backend finds nothing, and so cannot be seen.
// A new password is then taken for an eviction.

import (
	"sync"
	"time"

	"github.com/pgherald/pgherald/internal/auth"
)

// evidence changes when a password may have been changed. A directory's shows only in the next login.
type evidence struct {
	rolesVersion string
	latestLogin  auth.Proof
}

// absence is what a pool knows of the times at which its role had no backend.
type absence struct {
	mu       sync.Mutex
	wasBare  bool      // the role had no backend at the last tick
	until    time.Time // clients that connected before it are in doubt; zero if none is
	examined evidence  // under which the clients in doubt were last checked
	partly   bool      // that check left out clients that came after until
	checking bool
}

// beginCheck is called at each tick. It returns the time before which clients are to be checked now, or zero.
func (a *absence) beginCheck(bare, paused bool, current evidence) time.Time {
	a.mu.Lock()
	defer a.mu.Unlock()
	absent := bare && a.wasBare // one tick may fall between a backend and its replacement
	if absent {
		a.until = time.Now()
	}
	a.wasBare = bare
	if paused || a.checking || a.until.IsZero() {
		return time.Time{}
	}
	if current != a.examined || a.partly && absent {
		a.checking, a.partly = true, !absent
		return a.until
	}
	if time.Since(a.until) > terminationGap { // the evidence may come late
		a.until = time.Time{}
	}
	return time.Time{}
}

func (a *absence) endCheck(examined evidence, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.checking = false
	a.examined = examined
	if err != nil {
		a.examined = evidence{}
	}
}

// evictUnseen closes the clients whose password was replaced by the time that their role had no backend.
func (p *rolePool) evictUnseen(clients []*client, bare bool) {
	s, cluster := p.database.server, p.database.cluster
	current := evidence{cluster.Upstream.Roles().Version(), p.identity.Load().Proof}
	until := p.absence.beginCheck(bare, p.Stats().Paused, current)
	if until.IsZero() {
		return
	}
	doubted := map[auth.Proof][]*client{}
	for _, c := range clients {
		if proof := c.proof.Value(); c.connected.Before(until) && proof != (auth.Proof{}) {
			doubted[proof] = append(doubted[proof], c)
		}
	}
	s.background.Go(func() {
		err := p.closeRevoked(doubted, cluster.Auth.IsReplaced, "The role's password was changed, and it had no backend left.")
		if err != nil {
			select {
			case <-time.After(terminationGap): // a refusal is a line in the log of Postgres
			case <-s.life.Done():
			}
		}
		p.absence.endCheck(current, err)
	})
}
