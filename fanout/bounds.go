package fanout

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"time"
)

const (
	// Queues are audited each time the stream has carried this share of a bound.
	auditShare = 64
	// stallPatience is how long a subscriber may be past its bound without reading anything.
	stallPatience = time.Second
	// garbageShare of the total bound may await the collector while the queues are full.
	garbageShare = 4
)

// auditDue counts a frame, and reports whether it is time to enforce the bounds.
func (db *database) auditDue(size int) bool {
	r := db.router
	db.unaudited += int64(size)
	if db.unaudited < min(r.maxSubscriberBytes.Load(), r.maxTotalBytes.Load())/auditShare && r.totalBytes.Load() <= r.maxTotalBytes.Load() {
		return false
	}
	db.unaudited = 0
	return true
}

// enforce never makes the source wait: that would hold up every barrier, and so every client that listens.
func (db *database) enforce() {
	r := db.router
	db.Flush()
	r.shed()
	db.audit()
	if limit, garbage := r.maxTotalBytes.Load(), r.garbage.Load(); garbage > limit/garbageShare && r.totalBytes.Load()+garbage > limit {
		signal(r.wasteful)
	}
}

// collect keeps a flood from doubling the memory of the queues, which the collector alone would let it.
func (r *Router) collect(ctx context.Context) {
	for {
		select {
		case <-r.wasteful:
			r.garbage.Store(0)
			runtime.GC()
		case <-ctx.Done():
			return
		}
	}
}

// audit empties the queues that have been past their bound, and stalled, for too long.
func (db *database) audit() {
	r := db.router
	limit, now := r.maxSubscriberBytes.Load(), time.Now()
	var overflowing []*Subscriber
	next := time.Duration(0)

	db.mu.Lock()
	for _, s := range db.behind {
		if s.queue.size().bytes <= limit {
			s.stuckSince = time.Time{}
			continue
		}
		if s.stuckSince.IsZero() || s.stall == Flowing {
			s.stuckSince = now
		}
		if left := stallPatience - now.Sub(s.stuckSince); left <= 0 {
			overflowing = append(overflowing, s)
		} else {
			next = min(cmp.Or(next, left), left)
		}
	}
	var losses []RecentLoss
	for _, s := range overflowing {
		losses = append(losses, s.overflow(reasonOverflow))
	}
	switch {
	case next == 0:
	case db.auditor == nil:
		db.auditor = time.AfterFunc(next, db.audit)
	default:
		db.auditor.Reset(next)
	}
	db.mu.Unlock()

	r.reportOverflows(losses, limit)
}

// shed brings all queues together back under their bound, and an eighth further
// so that it is not needed again at once. The longest queues go first.
func (r *Router) shed() {
	limit := r.maxTotalBytes.Load()
	if r.totalBytes.Load() <= limit {
		return
	}
	r.shedding.Lock()
	defer r.shedding.Unlock()
	type candidate struct {
		*Subscriber
		lag int64
	}
	var candidates []candidate
	for _, db := range r.allDatabases() {
		db.mu.Lock()
		for _, s := range db.behind {
			candidates = append(candidates, candidate{s, s.queue.size().bytes})
		}
		db.mu.Unlock()
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Compare(b.lag, a.lag) })
	var losses []RecentLoss
	for _, c := range candidates {
		if r.totalBytes.Load() <= limit-limit/8 {
			break
		}
		c.db.mu.Lock()
		if len(c.queue) > 0 {
			losses = append(losses, c.overflow(reasonTotalOverflow))
		}
		c.db.mu.Unlock()
	}
	r.reportOverflows(losses, limit)
}
