package proxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy/internal/pool"
	"github.com/pgherald/pgherald/wire"
)

// avoidance is for how long a standby gets no readers of a pool after it has refused them a backend.
const avoidance = time.Second

// readOnly is in the start-up packet of a reader's backends, so that no reset undoes it.
var readOnly = []wire.Setting{{Name: "default_transaction_read_only", Value: "on"}}

// errPassOver sends a client that waits for a standby's backend to the primary.
var errPassOver = errors.New("the standby has no backend for this pool")

// reading is what a pool has besides if its transactions go to standbys. Its own backends are those on the primary.
type reading struct {
	staleness atomic.Int64 // a time.Duration

	mu       sync.Mutex
	branches map[*upstream.Standby]*standbyPool
}

// standbyPool is the pool.Source of the branch on one standby.
type standbyPool struct {
	trunk   *rolePool
	standby *upstream.Standby
	branch  *pool.Pool
	refused atomic.Pointer[time.Time]
}

// branchOn returns nil if the standby is to be avoided.
func (p *rolePool) branchOn(standby *upstream.Standby) *pool.Pool {
	r := &p.reading
	r.mu.Lock()
	defer r.mu.Unlock()
	on := r.branches[standby]
	if on == nil {
		on = &standbyPool{trunk: p, standby: standby}
		on.branch = p.Branch(on)
		if r.branches == nil {
			r.branches = map[*upstream.Standby]*standbyPool{}
		}
		r.branches[standby] = on
	}
	if refused := on.refused.Load(); refused != nil && time.Since(*refused) < avoidance && len(on.branch.Conns()) == 0 {
		return nil
	}
	return on.branch
}

// lopBranches gives up those whose standby is gone.
func (p *rolePool) lopBranches() {
	var gone []*standbyPool
	r := &p.reading
	r.mu.Lock()
	for standby, on := range r.branches {
		if standby.IsGone() {
			gone = append(gone, on)
		}
	}
	r.mu.Unlock()
	for _, on := range gone {
		if p.Lop(on.branch, errPassOver) {
			r.mu.Lock()
			delete(r.branches, on.standby)
			r.mu.Unlock()
		}
	}
}

// Open hides the cause from the pool, which would keep its clients waiting for a server that is away.
func (s *standbyPool) Open(ctx context.Context, place *pool.Backend, _ pool.Owner) (pool.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, standbyLogin)
	defer cancel()
	conn, err := s.trunk.open(ctx, place, s.standby)
	if err != nil {
		now := time.Now()
		s.refused.Store(&now)
		return nil, fmt.Errorf("%w: %s", errPassOver, err.Error())
	}
	return conn, nil
}

// standbyLogin bounds the opening of a backend there, since the primary could serve meanwhile.
const standbyLogin = 3 * time.Second

func (s *standbyPool) Forget()                               { s.trunk.Forget() }
func (s *standbyPool) KeyCheck() func(context.Context) error { return nil }
func (s *standbyPool) TimedOut(clients int) error            { return s.trunk.TimedOut(clients) }

// followStandbys starts or ends that for each cluster. Clients that read outlast a reload that has removed their database.
func (s *Server) followStandbys() {
	settings := s.settings.Load()
	for _, c := range s.clusters {
		wanted := slices.ContainsFunc(c.allPools(), func(p *rolePool) bool { return p.reads })
		for alias := range settings.Readers {
			wanted = wanted || s.clusterOf(settings, alias) == c
		}
		c.standbys.set(wanted, s, c.Upstream.Standbys())
	}
}

// standbyWatch has a cluster's standbys followed for as long as some pool may read from them.
type standbyWatch struct {
	mu   sync.Mutex
	stop context.CancelFunc // nil while they are not
	done chan struct{}
}

func (w *standbyWatch) set(wanted bool, s *Server, standbys *upstream.Standbys) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case wanted && w.stop == nil:
		ctx, stop := context.WithCancel(s.life)
		earlier, done := w.done, make(chan struct{})
		w.stop, w.done = stop, done
		s.background.Go(func() {
			defer close(done)
			if earlier != nil {
				<-earlier
			}
			standbys.Follow(ctx)
		})
	case !wanted && w.stop != nil:
		w.stop()
		w.stop = nil
	}
}
