package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

// latency counts from just before COMMIT is sent, so the producer's own flush is included.
// Events are started on a schedule, whether or not earlier ones have finished.
func latency(ctx context.Context, pool *pgxpool.Pool, mode string) error {
	warmUp := *rate
	total := warmUp + int(duration.Seconds()*float64(*rate))
	began := time.Now()
	committed, started := make([]time.Duration, total), make([]atomic.Int64, total)
	var handled atomic.Int64
	worker, err := jobqueue.NewWorker(pool, jobqueue.WorkerConfig{Queues: map[string]int{"events": 50}, Logger: quiet})
	if err != nil {
		return err
	}
	jobqueue.Handle(worker, "event", func(_ context.Context, job *jobqueue.Job[int]) error {
		if started[job.Args].CompareAndSwap(0, int64(time.Since(began))) {
			handled.Add(1)
		}
		return nil
	})
	err = withRelay(ctx, pool, mode, func(ctx context.Context, _ *outbox.Relay) error {
		group, ctx := errgroup.WithContext(ctx)
		working, stop := context.WithCancel(ctx)
		group.Go(func() error { return worker.Run(working) })
		first := time.Now()
		for n := 0; n < total && ctx.Err() == nil; n++ {
			time.Sleep(time.Until(first.Add(time.Duration(n) * time.Second / time.Duration(*rate))))
			group.Go(func() error {
				return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, "INSERT INTO outbox (aggregate_id, event_type, payload) VALUES ($1, 'event', $2)", strconv.Itoa(n%aggregates), strconv.Itoa(n))
					committed[n] = time.Since(began)
					return err
				})
			})
		}
		group.Go(func() error {
			defer stop()
			return until(ctx, func() bool { return handled.Load() == int64(total) })
		})
		return group.Wait()
	})
	if err != nil {
		return err
	}
	var waits []float64
	for n := warmUp; n < total; n++ {
		waits = append(waits, (time.Duration(started[n].Load())-committed[n]).Seconds()*1000)
	}
	slices.Sort(waits)
	fmt.Printf("commit to handler start, %-4s  %d events at %d/s:  p50 %.1f ms  p99 %.1f ms  max %.1f ms\n",
		mode, len(waits), *rate, waits[len(waits)/2], waits[len(waits)*99/100], waits[len(waits)-1])
	return nil
}
