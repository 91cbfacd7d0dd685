package jobqueue

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/pgherald/pgherald/internal/scheduler"
)

// Drain works until none of the worker's queues has a job that could start now, which includes the
// jobs that its handlers enqueue or free. It waits for no delay, back-off or rate limit. It is for
// tests and one-off scripts, and may be called again, but not at the same time or after [Worker.Run].
func (w *Worker) Drain(ctx context.Context) error {
	if w.started.Swap(true) {
		return errors.New("drain: the worker is running")
	}
	defer w.started.Store(false)
	if err := w.checkAccess(ctx); err != nil {
		return wrap("drain", err)
	}
	closeShared, err := w.openShared(ctx)
	if err != nil {
		return wrap("drain", err)
	}
	defer closeShared()
	ctx, cancel := context.WithCancel(ctx)
	var support sync.WaitGroup
	defer support.Wait()
	defer cancel()
	support.Go(func() { w.keep(ctx, "listener", w.listen) })

	for again := true; again; {
		again = false
		for queue, slots := range w.config.Queues {
			worked, err := newRunner(w, queue, slots).drain(ctx)
			if err != nil {
				return wrap("drain", err)
			}
			again = again || worked
		}
	}
	return nil
}

func (r *runner) drain(ctx context.Context) (worked bool, err error) {
	defer func() { scheduler.Close(r.conn) }()
	for {
		r.gather()
		r.timersAt = time.Time{}
		if err := r.exchange(ctx, ctx, r.slots-r.running-len(r.blocked)); err != nil || r.unfinished() == 0 {
			return worked, err
		}
		worked = true
		if len(r.results) > 0 || r.hopeful && r.unfinished() < r.slots {
			continue
		}
		select {
		case a := <-r.finished:
			r.accept(a)
		case <-r.recheck:
			r.recheckNow = true
		case <-ctx.Done():
			return worked, ctx.Err()
		}
	}
}
