package main

import (
	"context"
	"strconv"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/jobqueue"
)

func features(ctx context.Context, l *lab) error {
	rates, err := l.compare(ctx, "Jobs with a unique key each, in a queue with both limits", "jobs/s",
		contender{"plain", drainRate(ours(noKey))},
		contender{"in pairs", drainRate(withFeatures(2))},
		contender{"in chains of 10", drainRate(withFeatures(10))})
	if err == nil {
		ratio("in pairs / plain", rates[1], rates[0])
		ratio("chains of 10 / plain", rates[2], rates[0])
	}
	return err
}

// withFeatures gives every job a unique key, and puts it in a chain of the given length, in which it waits for
// a job from an earlier transaction. The queue has both limits, set so that only their cost shows.
func withFeatures(length int) opener {
	const chains = 5000
	return func(ctx context.Context, pool *pgxpool.Pool, n int, handled func(int)) (queue, error) {
		q, err := ours(noKey)(ctx, pool, 0, handled)
		if err == nil {
			err = jobqueue.LimitQueue(ctx, pool, "bench", jobqueue.Limits{MaxRunning: slots, Rate: 1_000_000})
		}
		var previous []int64
		for first := 0; first < n && err == nil; first += chains {
			jobs := make([]jobqueue.Spec, min(chains, n-first))
			for i := range jobs {
				jobs[i] = jobqueue.Spec{Queue: "bench", Kind: "noop", Args: noop{first + i}, UniqueKey: strconv.Itoa(first + i)}
				if first/chains%length > 0 {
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
}
