package scheduler

import (
	"context"
	"slices"
	"sync"
	"time"
)

// turnRest is how long a scheduler that has made way stays out of the queue. With
// the second for which another may take to make way in turn, it bounds how late a job is.
const turnRest = 3 * time.Second

// turns bounds how many schedulers are connected at once. The others wait, first come, first served.
type turns struct {
	limit func() int

	mu      sync.Mutex
	holders int
	waiting []chan struct{} // at most one for each database
}

// take reports whether the turn has come before ctx ended. If so, give must follow.
func (t *turns) take(ctx context.Context) bool {
	mine := make(chan struct{})
	t.mu.Lock()
	t.waiting = append(t.waiting, mine)
	t.admit()
	t.mu.Unlock()
	select {
	case <-mine:
		return true
	case <-ctx.Done():
		return false // all schedulers end together, so the queue no longer matters
	}
}

func (t *turns) give() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.holders--
	t.admit()
}

func (t *turns) admit() {
	for len(t.waiting) > 0 && t.holders < max(1, t.limit()) {
		close(t.waiting[0])
		t.holders, t.waiting = t.holders+1, slices.Delete(t.waiting, 0, 1)
	}
}

// wanted reports whether a holder should make way.
func (t *turns) wanted() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.admit() // the limit may have grown
	return len(t.waiting) > 0 || t.holders > max(1, t.limit())
}
