package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
	"github.com/pgherald/pgherald/jobqueue"
)

const (
	tenantCount = 10_000
	largeTenant = 1_000_000 // jobs
	newcomer    = -1        // the number of a job whose start is timed
)

// tenants compares a queue of 10,000 tenants under limits, one of which has a million jobs, with a plain queue.
// The two take turns, and are filled again for each round.
func tenants(ctx context.Context, l *lab) error {
	return l.inDatabase(ctx, "plain", func(plain *pgxpool.Pool) error {
		return l.inDatabase(ctx, "shared", func(shared *pgxpool.Pool) error {
			if err := loadLargeTenant(ctx, shared); err != nil {
				return err
			}
			var plainRates, sharedRates, delays []float64
			for range *rounds {
				rate, _, err := tenantRound(ctx, plain, func(int) string { return "" })
				if err != nil {
					return err
				}
				plainRates = append(plainRates, rate)
				rate, waited, err := tenantRound(ctx, shared, func(i int) string { return strconv.Itoa(i % (tenantCount - 1)) })
				if err != nil {
					return err
				}
				sharedRates, delays = append(sharedRates, rate), append(delays, waited...)
			}
			fmt.Printf("%d jobs in 9,999 tenants beside one with a million, each limited to 10 at once and 1,000 a second\n", *jobCount)
			plainRate, sharedRate := throwaway.Median(plainRates), throwaway.Median(sharedRates)
			fmt.Printf("  %-36s %10.0f jobs/s\n  %-36s %10.0f jobs/s\n", "plain", plainRate, "tenants", sharedRate)
			ratio("tenants / plain", sharedRate, plainRate)
			fmt.Printf("  %-36s %10.1f ms, at most %.1f of %d\n", "a new tenant's job starts, p50",
				throwaway.Median(delays), slices.Max(delays), len(delays))
			return nil
		})
	})
}

func loadLargeTenant(ctx context.Context, pool *pgxpool.Pool) error {
	fmt.Fprintln(os.Stderr, "  loading 1,000,000 jobs")
	err := load(ctx, pool, 0, noKey)
	if err == nil {
		err = jobqueue.LimitTenants(ctx, pool, "bench", jobqueue.Limits{MaxRunning: 10, Rate: 1000})
	}
	for loaded := 0; loaded < largeTenant && err == nil; loaded += 50_000 {
		_, err = pool.Exec(ctx, `SELECT count(*) FROM pgherald.enqueue_many((
			SELECT jsonb_agg('{"queue": "bench", "kind": "noop", "tenant": "large"}'::jsonb) FROM generate_series(1, 50000)))`)
	}
	return err
}

// tenantRound returns the rate until the round's jobs have run, and how long new tenants' jobs took to start meanwhile.
func tenantRound(ctx context.Context, pool *pgxpool.Pool, tenant func(i int) string) (rate float64, delays []float64, err error) {
	var all atomic.Int64
	count, handled := countdown(*jobCount)
	started := make(chan time.Time, 1)
	q, err := ours(noKey)(ctx, pool, 0, func(n int) {
		all.Add(1)
		if n == newcomer {
			started <- time.Now()
		} else if n > 0 {
			count()
		}
	})
	jobs := make([]jobqueue.Spec, *jobCount)
	for i := range jobs {
		jobs[i] = jobqueue.Spec{Queue: "bench", Kind: "noop", Args: noop{i + 1}, Tenant: tenant(i)}
	}
	for part := range slices.Chunk(jobs, 50_000) {
		if err == nil {
			_, err = jobqueue.EnqueueMany(ctx, pool, part)
		}
	}
	if err == nil {
		_, err = pool.Exec(ctx, "VACUUM ANALYZE")
	}
	if err != nil {
		return 0, nil, err
	}
	began := time.Now()
	err = during(ctx, q.work, func(ctx context.Context) error {
		for {
			select {
			case <-handled:
				rate = float64(all.Load()) / time.Since(began).Seconds()
				return nil
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(50 * time.Millisecond):
			}
			if tenant(0) == "" || all.Load() == 0 {
				continue
			}
			sent := time.Now()
			job := jobqueue.Spec{Queue: "bench", Kind: "noop", Args: noop{newcomer}, Tenant: sent.String()}
			if _, err := jobqueue.Enqueue(ctx, pool, job); err != nil {
				return err
			}
			at, err := await(ctx, started)
			if err != nil {
				return err
			}
			delays = append(delays, milliseconds(at.Sub(sent)))
		}
	})
	return rate, delays, err
}
