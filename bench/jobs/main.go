// Jobs measures the job queue on a throwaway Postgres, beside a tuned River. Contenders
// take turns, each round in a new database, and the medians are printed.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/jobqueue"
)

var (
	only     = flag.String("only", "throughput,features,tenants,latency,backlog,deep,enqueue,cost,held,held-keys", "the benchmarks to run")
	rounds   = flag.Int("rounds", 3, "turns for each contender")
	jobCount = flag.Int("jobs", 50_000, "jobs in a round of throughput")
	heldFor  = flag.Duration("held", time.Minute, "how long the benchmark held keeps its transaction open")
	binary   = flag.String("pgherald", "", "a pgherald binary whose `serve` is the scheduler in the enqueue benchmark (default: the same code in this process)")

	benchmarks = map[string]func(context.Context, *lab) error{
		"throughput": throughput, "latency": latency, "backlog": backlog, "deep": deepKey, "enqueue": enqueueRate, "cost": claimCost,
		"features": features, "tenants": tenants,
		"held":      held(map[string]opener{"pgherald": ours(noKey), "River": tunedRiver}),
		"held-keys": held(map[string]opener{"a key each": ours(strconv.Itoa), "1,000 keys": ours(thousandKeys)}),
	}
	quiet = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
)

func main() { throwaway.Main("jobs", map[string]string{"wal_level": "replica"}, checkFlags, run) }

func checkFlags() error {
	if *rounds < 1 || *jobCount < 1 {
		return errors.New("-rounds and -jobs must be at least 1")
	}
	return nil
}

func run(ctx context.Context, server *localpg.Server) error {
	all := throwaway.Benchmarks{}
	for name, measure := range benchmarks {
		all[name] = func(ctx context.Context) error { return measure(ctx, &lab{server}) }
	}
	return all.Run(ctx, *only)
}

type lab struct{ server *localpg.Server }

// contender measures one figure in an empty database.
type contender struct {
	name    string
	measure func(context.Context, *pgxpool.Pool) (float64, error)
}

// compare prints and returns each contender's median.
func (l *lab) compare(ctx context.Context, title, unit string, contenders ...contender) ([]float64, error) {
	samples := make([][]float64, len(contenders))
	for round := range *rounds {
		for turn := range contenders {
			i := (round + turn) % len(contenders)
			err := l.inDatabase(ctx, "bench", func(pool *pgxpool.Pool) error {
				figure, err := contenders[i].measure(ctx, pool)
				samples[i] = append(samples[i], figure)
				return err
			})
			if err != nil {
				return nil, fmt.Errorf("%s: %w", contenders[i].name, err)
			}
			fmt.Fprintf(os.Stderr, "  round %d/%d  %s: %.2f %s\n", round+1, *rounds, contenders[i].name, samples[i][round], unit)
		}
	}
	fmt.Println(title)
	medians := make([]float64, len(contenders))
	for i, c := range contenders {
		medians[i] = throwaway.Median(samples[i])
		fmt.Printf("  %-36s %10.2f %s  (%.2f to %.2f)\n", c.name, medians[i], unit, slices.Min(samples[i]), slices.Max(samples[i]))
	}
	return medians, nil
}

func (l *lab) inDatabase(ctx context.Context, name string, use func(*pgxpool.Pool) error) (err error) {
	admin, err := pgx.Connect(ctx, l.server.DSN("postgres"))
	if err != nil {
		return err
	}
	defer func() { _ = admin.Close(ctx) }()
	if _, err := admin.Exec(ctx, "CREATE DATABASE "+name); err != nil {
		return err
	}
	pool, err := pgxpool.New(ctx, l.server.DSN(name)+"&pool_max_conns=40")
	if err != nil {
		return err
	}
	err = use(pool)
	pool.Close()
	_, notDropped := admin.Exec(ctx, "DROP DATABASE "+name+" WITH (FORCE)")
	return errors.Join(err, notDropped)
}

// load installs the schema and enqueues n jobs.
func load(ctx context.Context, pool *pgxpool.Pool, n int, key func(i int) string) error {
	if _, _, err := jobqueue.Migrate(ctx, pool); err != nil {
		return err
	}
	jobs := make([]jobqueue.Spec, 0, 10_000)
	for i := range n {
		jobs = append(jobs, jobqueue.Spec{Queue: "bench", Kind: "noop", Args: noop{i}, Key: key(i)})
		if len(jobs) == cap(jobs) || i == n-1 {
			if _, err := jobqueue.EnqueueMany(ctx, pool, jobs); err != nil {
				return err
			}
			jobs = jobs[:0]
		}
	}
	_, err := pool.Exec(ctx, "VACUUM ANALYZE")
	return err
}

func noKey(int) string { return "" }

func thousandKeys(i int) string { return strconv.Itoa(i % 1000) }

func ratio(name string, a, b float64) { fmt.Printf("  %-36s %10.2f x\n", name, a/b) }

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
