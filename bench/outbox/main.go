// Outbox measures the relay on a throwaway Postgres with fsync on: the time from an event's
// commit to the start of its handler, and its rate beside that of bulk enqueue alone.
package main

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

var (
	only     = flag.String("only", "latency,throughput", "the benchmarks to run")
	rate     = flag.Int("rate", 300, "events a second in the latency benchmark")
	duration = flag.Duration("duration", 15*time.Second, "of the latency benchmark, for each mode")
	events   = flag.Int("events", 50_000, "events in a round of throughput")
	rounds   = flag.Int("rounds", 3, "turns for each contender in throughput")

	quiet = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	modes = []string{"wal", "poll"}
)

const aggregates = 1000

func main() { throwaway.Main("outbox", nil, checkFlags, run) }

func checkFlags() error {
	if *rate < 1 || *duration < time.Second || *events < 1 || *rounds < 1 {
		return errors.New("-rate, -events and -rounds must be at least 1, and -duration at least 1s")
	}
	return nil
}

func run(ctx context.Context, server *localpg.Server) error {
	return throwaway.Benchmarks{
		"latency":    func(ctx context.Context) error { return latencyOfEachMode(ctx, server) },
		"throughput": func(ctx context.Context) error { return throughput(ctx, server) },
	}.Run(ctx, *only)
}

func latencyOfEachMode(ctx context.Context, server *localpg.Server) error {
	for _, mode := range modes {
		if err := inFreshSchema(ctx, server, func(pool *pgxpool.Pool) error { return latency(ctx, pool, mode) }); err != nil {
			return err
		}
	}
	return nil
}

func inFreshSchema(ctx context.Context, server *localpg.Server, work func(*pgxpool.Pool) error) error {
	pool, err := pgxpool.New(ctx, server.DSN("postgres")+"&pool_max_conns=16")
	if err != nil {
		return err
	}
	defer pool.Close()
	if _, _, err := jobqueue.Migrate(ctx, pool); err != nil {
		return err
	}
	if _, err := pool.Exec(ctx, "CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_id text, event_type text, payload jsonb)"); err != nil {
		return err
	}
	if err := work(pool); err != nil {
		return err
	}
	if _, err := outbox.Drop(ctx, pool.Config().ConnConfig, outbox.Config{Table: "outbox"}); err != nil {
		return err
	}
	_, err = pool.Exec(ctx, "DROP TABLE outbox; DROP SCHEMA pgherald CASCADE")
	return err
}

// withRelay runs a relay for as long as work does, which begins once it relays.
func withRelay(ctx context.Context, pool *pgxpool.Pool, mode string, work func(context.Context, *outbox.Relay) error) error {
	relay, err := outbox.New(pool.Config().ConnConfig, outbox.Config{Table: "outbox", Mode: mode, To: "jobs:events"}, quiet)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	ctx, stop := context.WithCancel(ctx)
	group.Go(func() error { return relay.Run(ctx) })
	group.Go(func() error {
		defer stop()
		if err := until(ctx, func() bool { return relay.Stats().State == "relaying" }); err != nil {
			return err
		}
		return work(ctx, relay)
	})
	return group.Wait()
}

func until(ctx context.Context, holds func() bool) error {
	for !holds() {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
