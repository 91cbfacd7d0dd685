package fanout

import (
	"context"
	"runtime"
	"sync"
	"time"
)

const (
	maxSweepers = 8
	// Work is counted in bytes. A write to a socket costs about as much as copying wakeWork of them.
	wakeWork = 8 << 10
	// turnWork ends a line's turn: 128 wakes that find little to read, or a few that each fill a socket.
	turnWork = 128 * wakeWork
	// sweepSlice is how long a sweeper works before it lets other goroutines run. The
	// runtime would step in only every 10 ms, and a barrier passes through several goroutines.
	sweepSlice = time.Millisecond
)

// line is the subscribers that wait for a wake on account of one channel, first come first served.
// The sweepers' lock guards it.
type line struct {
	first, last *Subscriber // linked by nextInLine
	next        *line       // whose turn follows
	work        int64       // done in this turn
}

// sweepers call the wake functions. The lines take turns of equal work, so a quiet
// channel waits for one turn of a flooded one, however many subscribers that has.
type sweepers struct {
	mu          sync.Mutex // taken after any other lock
	ready       sync.Cond
	first, last *line // the lines that are not empty; it is the turn of the first
	losses      line  // of the subscribers that have a loss to read
	stopped     bool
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

// sweep wakes s, and returns the work that this took.
func (s *Subscriber) sweep() int64 {
	before := s.bytesRead.Load()
	s.queued.Store(false)
	s.wake()
	return wakeWork + s.bytesRead.Load() - before
}

// add has subscribers woken for a loss.
func (w *sweepers) add(subscribers []*Subscriber) {
	w.join(&w.losses, subscribers)
	w.start()
}

// join puts subscribers at the end of a line. The caller owes a call of start.
func (w *sweepers) join(l *line, subscribers []*Subscriber) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range subscribers {
		if l.first == nil {
			l.first = s
			w.schedule(l)
		} else {
			l.last.nextInLine = s
		}
		l.last = s
	}
}

// start rouses a sweeper, unless all are at work.
func (w *sweepers) start() { w.ready.Signal() }

// schedule gives l the last turn.
func (w *sweepers) schedule(l *line) {
	l.work = 0
	if w.first == nil {
		w.first = l
	} else {
		w.last.next = l
	}
	w.last = l
}

// endTurn takes the first line out of the order.
func (w *sweepers) endTurn() {
	l := w.first
	w.first, l.next = l.next, nil
	if w.first == nil {
		w.last = nil
	}
}

// run sweeps until ctx ends, on half of the processors: queries need the rest.
func (w *sweepers) run(ctx context.Context) {
	var group sync.WaitGroup
	for range min(max(runtime.GOMAXPROCS(0)/2, 1), maxSweepers) {
		group.Go(w.sweep)
	}
	<-ctx.Done()
	w.stop()
	group.Wait()
}

func (w *sweepers) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopped = true
	w.ready.Broadcast()
}

func (w *sweepers) sweep() {
	for w.await() {
		w.sweepUntil(time.Now().Add(sweepSlice))
		runtime.Gosched()
	}
}

// await waits for a subscriber, and returns false once the sweepers are stopped.
func (w *sweepers) await() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.first == nil && !w.stopped {
		w.ready.Wait()
	}
	return !w.stopped
}

// sweepUntil returns sooner if nobody is left.
func (w *sweepers) sweepUntil(end time.Time) {
	w.mu.Lock()
	for w.first != nil && time.Until(end) > 0 {
		s, l := w.take()
		w.mu.Unlock()
		work := s.sweep()
		w.mu.Lock()
		l.work += work
	}
	w.mu.Unlock()
}

// take removes the subscriber whose turn it is from its line. There must be one.
func (w *sweepers) take() (*Subscriber, *line) {
	for w.first.work >= turnWork {
		spent := w.first
		w.endTurn()
		w.schedule(spent)
	}
	l := w.first
	s := l.first
	l.first, s.nextInLine = s.nextInLine, nil
	if l.first == nil {
		l.last = nil
		w.endTurn()
	}
	if w.first != nil {
		w.start()
	}
	return s, l
}

// signal leaves a token in a channel of capacity 1, unless there is one.
func signal(ready chan<- struct{}) {
	select {
	case ready <- struct{}{}:
	default:
	}
}
