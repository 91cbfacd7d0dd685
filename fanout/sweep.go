package fanout

import (
	"context"
	"runtime"
	"sync"
	"time"
)

const (
	maxSweepers = 8
	// sweepBatch is how many subscribers a sweeper takes at a time.
	sweepBatch = 32
	// sweepSlice is how long a sweeper works on a batch before it lets other goroutines run.
	sweepSlice = time.Millisecond
)

// sweepers call the wake functions, first come first served.
type sweepers struct {
	mu      sync.Mutex // taken after any other lock
	ready   sync.Cond
	waiting []*Subscriber // from index next on; each at most once
	next    int
	stopped bool
}

func newSweepers() *sweepers {
	w := &sweepers{}
	w.ready.L = &w.mu
	return w
}

// appendIfUnqueued adds s to a list that is going to be swept, unless it is in one.
func (s *Subscriber) appendIfUnqueued(list []*Subscriber) []*Subscriber {
	if s.queued.Swap(true) {
		return list
	}
	return append(list, s)
}

func sweep(subscribers []*Subscriber) {
	for _, s := range subscribers {
		s.queued.Store(false)
		s.wake()
	}
}

// sweepYielding is for batches in which each wake may fill a socket. The runtime would
// step in only every 10 ms, and a barrier passes through several goroutines.
func sweepYielding(subscribers []*Subscriber) {
	began := time.Now()
	for i := range subscribers {
		if sweep(subscribers[i : i+1]); time.Since(began) > sweepSlice {
			runtime.Gosched()
			began = time.Now()
		}
	}
}

func (w *sweepers) add(subscribers []*Subscriber) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.next > len(w.waiting)/2 {
		left := copy(w.waiting, w.waiting[w.next:])
		clear(w.waiting[left:])
		w.waiting, w.next = w.waiting[:left], 0
	}
	w.waiting = append(w.waiting, subscribers...)
	w.ready.Signal()
}

// run sweeps until ctx ends, on half of the processors: queries need the rest.
func (w *sweepers) run(ctx context.Context) {
	var group sync.WaitGroup
	for range min(max(runtime.GOMAXPROCS(0)/2, 1), maxSweepers) {
		group.Go(func() {
			var batch [sweepBatch]*Subscriber
			for count := w.take(batch[:]); count > 0; count = w.take(batch[:]) {
				sweepYielding(batch[:count])
				clear(batch[:count])
			}
		})
	}
	<-ctx.Done()
	w.mu.Lock()
	w.stopped = true
	w.ready.Broadcast()
	w.mu.Unlock()
	group.Wait()
}

// take waits for subscribers, and returns 0 once the sweepers are stopped.
func (w *sweepers) take(batch []*Subscriber) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.next == len(w.waiting) && !w.stopped {
		w.ready.Wait()
	}
	if w.stopped {
		return 0
	}
	count := copy(batch, w.waiting[w.next:])
	clear(w.waiting[w.next : w.next+count])
	if w.next += count; w.next < len(w.waiting) {
		w.ready.Signal()
	}
	return count
}

// signal leaves a token in a channel of capacity 1, unless there is one.
func signal(ready chan<- struct{}) {
	select {
	case ready <- struct{}{}:
	default:
	}
}
