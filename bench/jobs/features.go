package main

import (
	"context"
	"strconv"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/jobqueue"
)

// chains is how many jobs of withFeatures wait for no other.
const chains = 5000

// withFeatures gives every job a unique key and, but for the first of each chain, a predecessor
// from an earlier transaction. The queue has both limits, set so that only their cost shows.
func withFeatures(ctx context.Context, pool *pgxpool.Pool, n int, handled func(int)) (queue, error) {
	q, err := ours(noKey)(ctx, pool, 0, handled)
	if err == nil {
		err = jobqueue.LimitQueue(ctx, pool, "bench", jobqueue.Limits{MaxRunning: slots, Rate: 1_000_000})
	}
	var previous []int64
	for first := 0; first < n && err == nil; first += chains {
		jobs := make([]jobqueue.Spec, min(chains, n-first))
		for i := range jobs {
			jobs[i] = jobqueue.Spec{Queue: "bench", Kind: "noop", Args: noop{first + i}, UniqueKey: strconv.Itoa(first + i)}
			if previous != nil {
				jobs[i].After = jobqueue.AllOf(previous[i])
			}
		}
		previous, err = jobqueue.EnqueueMany(ctx, pool, jobs)
	}
	if err == nil {
		_, err = pool.Exec(ctx, "VACUUM ANALYZE")
	}
	return q, err
}
