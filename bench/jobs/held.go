package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
)

// held measures queues that are filled while they are worked, before and during an old transaction.
func held(contenders map[string]opener) func(context.Context, *lab) error {
	return func(ctx context.Context, l *lab) error {
		fmt.Printf("Jobs enqueued and run, with about 20,000 waiting: for %s, and then for %s beside an open transaction\n", *heldFor/6, *heldFor)
		for _, name := range slices.Sorted(maps.Keys(contenders)) {
			if err := l.inDatabase(ctx, "bench", func(pool *pgxpool.Pool) error { return heldRates(ctx, pool, name, contenders[name]) }); err != nil {
				return err
			}
		}
		return nil
	}
}

func heldRates(ctx context.Context, pool *pgxpool.Pool, name string, open opener) error {
	const waiting, batch = 20_000, 2000
	var handled atomic.Int64
	q, err := open(ctx, pool, waiting, func(int) { handled.Add(1) })
	if err != nil {
		return err
	}
	enqueued := int64(waiting)
	feed := func(d time.Duration) (rate float64) {
		began, before := time.Now(), handled.Load()
		for time.Since(began) < d && err == nil {
			if enqueued-handled.Load() >= waiting {
				time.Sleep(2 * time.Millisecond)
				continue
			}
			err = q.enqueueMany(ctx, batch)
			enqueued += batch
		}
		return float64(handled.Load()-before) / time.Since(began).Seconds()
	}
	return during(ctx, q.work, func(ctx context.Context) error {
		free := feed(*heldFor / 6)
		return withOldTransaction(ctx, pool, func() error {
			early, last := feed(*heldFor*5/6), feed(*heldFor/6)
			whole := (5*early + last) / 6
			fmt.Printf("  %-10s %6.0f jobs/s before, %6.0f during (%.2f x), %6.0f in its last sixth (%.2f x)\n", name, free, whole, whole/free, last, last/free)
			return err
		})
	})
}

func withOldTransaction(ctx context.Context, pool *pgxpool.Pool, measure func() error) error {
	return pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "SELECT pg_current_xact_id()"); err != nil {
			return err
		}
		return measure()
	})
}

// claimCost compares a claim of one job before and after what would make it dearer.
func claimCost(ctx context.Context, l *lab) error {
	fmt.Println("A claim of one job, p50")
	for _, c := range []struct {
		name, sql string
		times     int
	}{
		{"beside 10,000 extended leases", "SELECT pgherald._extend_many(ids, attempts, '1 hour') FROM (%s, '1 ms')) c(ids, attempts)", 1},
		{"40,000 into an old transaction", "SELECT pgherald._exchange('bench', ids, attempts, 0, '1s', false) FROM (%s)) c(ids, attempts)", 4},
		{"beside 100,000 suspended jobs", `SELECT count(*) FROM (%s)) c(ids, attempts), unnest(ids, attempts) a(id, attempt),
			pgherald.await_signal(id, attempt, id::text, '1 day')`, 10},
	} {
		err := l.inDatabase(ctx, "bench", func(pool *pgxpool.Pool) error {
			if err := load(ctx, pool, 5000+10_000*c.times, noKey); err != nil {
				return err
			}
			before, err := claimOne(ctx, pool)
			if err != nil {
				return err
			}
			return withOldTransaction(ctx, pool, func() error {
				for range c.times {
					if _, err := pool.Exec(ctx, fmt.Sprintf(c.sql, "SELECT array_agg(id), array_agg(attempt) FROM pgherald.claim('bench', 10000")); err != nil {
						return err
					}
				}
				if _, err := pool.Exec(ctx, "SELECT pgherald._tick() FROM generate_series(1, 101)"); err != nil { // as a scheduler would have
					return err
				}
				after, err := claimOne(ctx, pool)
				fmt.Printf("  %-36s %10.2f ms against %.2f ms: %.2f x\n", c.name, after, before, after/before)
				return err
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// claimOne commits without waiting for the disk, which would hide the claim's own cost.
func claimOne(ctx context.Context, pool *pgxpool.Pool) (float64, error) {
	costs := make([]float64, 200)
	for i := range costs {
		var id int64
		began := time.Now()
		if err := pool.QueryRow(ctx, "SELECT id FROM pgherald.claim('bench', 1), set_config('synchronous_commit', 'off', true)").Scan(&id); err != nil {
			return 0, err
		}
		costs[i] = milliseconds(time.Since(began))
		if _, err := pool.Exec(ctx, "SELECT pgherald.complete($1, 1)", id); err != nil {
			return 0, err
		}
	}
	return throwaway.Median(costs), nil
}
