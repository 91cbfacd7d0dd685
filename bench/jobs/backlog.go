package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
)

// backlog compares claims on a short and a long queue, which take turns claim by claim.
func backlog(ctx context.Context, l *lab) error {
	// A third of the jobs have no key, a third have a key each, and a third share 1,000 keys.
	key := func(i int) string {
		return [...]string{"", "own " + strconv.Itoa(i), "shared " + strconv.Itoa(i%1000)}[i%3]
	}
	return l.inDatabase(ctx, "short", func(short *pgxpool.Pool) error {
		return l.inDatabase(ctx, "long", func(long *pgxpool.Pool) error {
			fmt.Fprintln(os.Stderr, "  loading 1,020,000 jobs")
			if err := load(ctx, short, 20_000, key); err != nil {
				return err
			}
			if err := load(ctx, long, 1_000_000, key); err != nil {
				return err
			}
			fmt.Println("A claim of 100 jobs, of which a third have no key, a third their own, and a third share 1,000 keys")
			if err := compareClaims(ctx, short, long); err != nil {
				return err
			}
			fmt.Println("The same, once the scheduler has given every key its first job")
			for _, pool := range []*pgxpool.Pool{short, long} {
				for more := true; more; {
					if err := pool.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pgherald._hints) FROM pgherald._tick()").Scan(&more); err != nil {
						return err
					}
				}
			}
			return compareClaims(ctx, short, long)
		})
	})
}

func compareClaims(ctx context.Context, pools ...*pgxpool.Pool) error {
	costs := make([][]float64, len(pools))
	for range 40 {
		for i, pool := range pools {
			var ids []int64
			began := time.Now()
			if err := pool.QueryRow(ctx, "SELECT array_agg(id) FROM pgherald.claim('bench', 100)").Scan(&ids); err != nil {
				return err
			}
			costs[i] = append(costs[i], milliseconds(time.Since(began)))
			if len(ids) != 100 {
				return fmt.Errorf("claimed %d jobs of 100", len(ids))
			}
			if _, err := pool.Exec(ctx, "SELECT pgherald.complete(id, 1) FROM unnest($1::bigint[]) id", ids); err != nil {
				return err
			}
		}
	}
	short, long := throwaway.Median(costs[0]), throwaway.Median(costs[1])
	fmt.Printf("  %-36s %10.2f ms\n  %-36s %10.2f ms\n", "20,000 waiting", short, "1,000,000 waiting", long)
	ratio("1,000,000 / 20,000", long, short)
	return nil
}
