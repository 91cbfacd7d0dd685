package main

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
)

func throughput(ctx context.Context, l *lab) error {
	rates, err := l.compare(ctx, fmt.Sprintf("%d no-op jobs, %d at once, from the worker's start until the last is recorded", *jobCount, slots), "jobs/s",
		contender{"River", drainRate(tunedRiver)},
		contender{"pgherald", drainRate(ours(noKey))},
		contender{"pgherald, 1,000 keys", drainRate(ours(thousandKeys))})
	if err == nil {
		ratio("pgherald / River", rates[1], rates[0])
		ratio("1,000 keys / River", rates[2], rates[0])
	}
	return err
}

func drainRate(open opener) func(context.Context, *pgxpool.Pool) (float64, error) {
	return func(ctx context.Context, pool *pgxpool.Pool) (rate float64, err error) {
		count, handled := countdown(*jobCount)
		q, err := open(ctx, pool, *jobCount, func(int) { count() })
		if err != nil {
			return 0, err
		}
		began := time.Now()
		err = during(ctx, q.work, func(ctx context.Context) error {
			_, err := await(ctx, handled)
			for unfinished := true; unfinished && err == nil; {
				time.Sleep(5 * time.Millisecond)
				err = pool.QueryRow(ctx, q.unfinished).Scan(&unfinished)
			}
			rate = float64(*jobCount) / time.Since(began).Seconds()
			return err
		})
		return rate, err
	}
}

func latency(ctx context.Context, l *lab) error {
	p50, err := l.compare(ctx, "From calling enqueue until the handler starts, on an idle queue, p50", "ms",
		contender{"River", startDelay(tunedRiver)},
		contender{"pgherald", startDelay(ours(noKey))},
		contender{"pgherald, with a key", startDelay(ours(strconv.Itoa))})
	if err == nil {
		ratio("pgherald / River", p50[1], p50[0])
	}
	return err
}

func startDelay(open opener) func(context.Context, *pgxpool.Pool) (float64, error) {
	const warmUp, jobs = 20, 120
	return func(ctx context.Context, pool *pgxpool.Pool) (float64, error) {
		started := make(chan time.Time, jobs)
		q, err := open(ctx, pool, 0, func(int) { started <- time.Now() })
		if err != nil {
			return 0, err
		}
		var delays []float64
		err = during(ctx, q.work, func(ctx context.Context) error {
			for i := range jobs {
				time.Sleep(10 * time.Millisecond)
				began := time.Now()
				if err := q.enqueue(ctx, i); err != nil {
					return err
				}
				at, err := await(ctx, started)
				if err != nil {
					return err
				}
				delays = append(delays, milliseconds(at.Sub(began)))
			}
			return nil
		})
		if err != nil {
			return 0, err
		}
		return throwaway.Median(delays[warmUp:]), nil
	}
}

func deepKey(ctx context.Context, l *lab) error {
	const deep, others = 180_000, 20_000
	behind := func(otherKeys int) func(context.Context, *pgxpool.Pool) (float64, error) {
		open := ours(func(i int) string {
			if i < deep {
				return "deep"
			}
			return strconv.Itoa(i % otherKeys)
		})
		return func(ctx context.Context, pool *pgxpool.Pool) (seconds float64, err error) {
			count, handled := countdown(others)
			q, err := open(ctx, pool, deep+others, func(n int) {
				if n >= deep {
					count()
				}
			})
			if err != nil {
				return 0, err
			}
			began := time.Now()
			err = during(ctx, q.work, func(ctx context.Context) error {
				_, err := await(ctx, handled)
				seconds = time.Since(began).Seconds()
				return err
			})
			return seconds, err
		}
	}
	_, err := l.compare(ctx, "Until 20,000 jobs have run that were enqueued behind 180,000 of one key", "s",
		contender{"in 1,000 keys", behind(1000)}, contender{"in a key each", behind(others)})
	return err
}

// countdown returns a function whose nth call closes the channel.
func countdown(n int) (func(), <-chan struct{}) {
	var calls atomic.Int64
	done := make(chan struct{})
	return func() {
		if calls.Add(1) == int64(n) {
			close(done)
		}
	}, done
}
