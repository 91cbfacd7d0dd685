package proxy

// An operator evicts a role by changing its password or setting NOLOGIN, and terminating its
// backends. An idle client has no backend to terminate, so a pool that loses all of its backends in
// that way is "stranded": its clients stay only if they could log in again.

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/proxy/internal/session"
	"github.com/pgherald/pgherald/wire"
)

const (
	evicted session.Reason = "evicted"
	// terminationGap is the longest pause between terminations that count as one act.
	terminationGap = 5 * time.Second
	// maxTrialPause bounds the growing pause between trials of a stranded pool's passwords.
	maxTrialPause = time.Minute
	// maxLastWords is more than the length of the error with which Postgres ends a backend.
	maxLastWords = 512
)

func errEvicted(detail string) error {
	err := wire.Errorf("57P01", "terminating connection due to administrator command")
	err.Detail = detail
	return err
}

// eviction is what a pool knows of terminated backends.
type eviction struct {
	mu          sync.Mutex
	first, last time.Time // of the latest run of terminations; first is zero once that has been judged
	stranded    time.Time // clients that connected before it are in doubt; zero if none is
	nextTrial   time.Time
	trying      bool
}

// endsInTermination looks only at the end of what a backend has sent. A row that looks the same closes nobody by itself.
func endsInTermination(data []byte) bool {
	return bytes.HasSuffix(data, []byte("\x00\x00")) && bytes.Contains(data[max(0, len(data)-maxLastWords):], []byte("\x00C57P01\x00"))
}

// noteTermination tells all pools of the role, since some may have had no backend to terminate.
func (c *cluster) noteTermination(role string) {
	now := time.Now()
	for _, p := range c.allPools() {
		if p.user != role {
			continue
		}
		e := &p.eviction
		e.mu.Lock()
		if e.first.IsZero() || now.Sub(e.last) > terminationGap {
			e.first = now
		}
		e.last = now
		e.mu.Unlock()
	}
}

// strandedAt returns when the pool lost all its backends to terminations, if its clients have yet to be cleared.
func (p *rolePool) strandedAt(backends []*backend) time.Time {
	e := &p.eviction
	e.mu.Lock()
	defer e.mu.Unlock()
	// A backend that is not being read may have ended unseen.
	survived := func(b *backend) bool { return b.connected.Before(e.first) && !b.dead.Load() && !b.unread.Load() }
	switch {
	case e.first.IsZero():
	case !slices.ContainsFunc(backends, survived):
		e.stranded, e.first, e.nextTrial = e.last, time.Time{}, time.Time{}
	case time.Since(e.last) > terminationGap:
		e.first = time.Time{}
	}
	return e.stranded
}

// evict closes the clients whose role has been dropped or shut out.
func (s *Server) evict() {
	clients := map[*rolePool][]*client{}
	for _, c := range s.allClients() {
		clients[c.pool] = append(clients[c.pool], c)
	}
	for p, own := range clients {
		p.evict(own)
	}
}

func (p *rolePool) evict(clients []*client) {
	roles, backends := p.database.cluster.Upstream.Roles(), p.backends()
	stranded := p.strandedAt(backends)
	doubted := map[auth.Proof][]*client{}
	for _, c := range clients {
		inDoubt := c.connected.Before(stranded)
		switch dropped, noLogin := roles.Fate(c.role); {
		case dropped:
			c.do(func() { c.session.CloseWhenIdle(evicted, errEvicted("The role has been dropped.")) })
		case noLogin && (inDoubt || len(backends) == 0):
			c.close(evicted, errEvicted("The role may no longer log in."))
		case inDoubt && c.proof.Value() != auth.Proof{}:
			doubted[c.proof.Value()] = append(doubted[c.proof.Value()], c)
		}
	}
	// The password may be changed after the terminations, so the doubt lasts until the pool is in use again.
	// NOLOGIN is seen up to a check of the upstream late, which the gap covers.
	inUse := len(backends) > 0 && time.Since(stranded) > terminationGap
	if !stranded.IsZero() && !p.Stats().Paused && p.eviction.beginTrial(len(backends) > 0) {
		s := p.database.server
		s.background.Go(func() {
			err := p.tryPasswords(s.life, doubted)
			p.eviction.endTrial(stranded, inUse && err == nil)
		})
	}
}

func (e *eviction) beginTrial(urgent bool) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.trying || !urgent && time.Now().Before(e.nextTrial) {
		return false
	}
	e.trying = true
	e.nextTrial = time.Now().Add(min(time.Since(e.stranded)/2, maxTrialPause))
	return true
}

func (e *eviction) endTrial(stranded time.Time, cleared bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.trying = false
	if cleared && e.stranded.Equal(stranded) {
		e.stranded = time.Time{}
	}
}

func (p *rolePool) tryPasswords(ctx context.Context, doubted map[auth.Proof][]*client) error {
	for proof, clients := range doubted {
		revoked, err := p.database.cluster.Auth.IsRevoked(ctx, p.user, p.database.name, proof)
		if err != nil {
			return err
		}
		if !revoked {
			continue
		}
		for _, c := range clients {
			c.close(evicted, errEvicted("The role's backends were terminated, and this session's password is no longer accepted."))
		}
	}
	return nil
}
