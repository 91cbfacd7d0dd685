// Channels measures pgherald.notify and pgherald.publish beside pg_notify, on a throwaway
// Postgres with fsync on: commits per second, the delay of a message on an idle system,
// and the delay of one that is sent behind a very large transaction.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/jobqueue"
)

var (
	only   = flag.String("only", "commits,latency,flood", "the benchmarks to run")
	rounds = flag.Int("rounds", 3, "turns for each contender in commits")
	turn   = flag.Int("turn", 5, "seconds in a turn")
	flood  = flag.Int("flood", 1_000_000, "messages in the large transaction")

	functions = []string{"pg_notify", "pgherald.notify", "pgherald.publish"}
)

// lab is a Postgres with a scheduler.
type lab struct {
	*localpg.Server
	conn, listener *pgx.Conn
}

func main() { throwaway.Main("channels", nil, checkFlags, run) }

func checkFlags() error {
	if *rounds < 1 || *turn < 1 || *flood < 1 {
		return errors.New("-rounds, -turn and -flood must be at least 1")
	}
	return nil
}

func run(ctx context.Context, server *localpg.Server) (err error) {
	l := &lab{Server: server}
	for _, conn := range []**pgx.Conn{&l.conn, &l.listener} {
		if *conn, err = l.connect(ctx, nil); err != nil {
			return err
		}
		defer scheduler.Close(*conn)
	}
	if _, _, err := jobqueue.Migrate(ctx, l.conn); err != nil {
		return err
	}
	if _, err := l.listener.Exec(ctx, "CREATE TABLE orders (id bigserial PRIMARY KEY); LISTEN orders"); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	finished := errors.New("finished")
	sequencer := &scheduler.Scheduler{Connect: l.connect, Remind: scheduler.DefaultRemind}
	group.Go(func() error { return sequencer.Run(ctx) })
	group.Go(func() error {
		for !sequencer.Active() && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		err := throwaway.Benchmarks{"commits": l.commits, "latency": l.latency, "flood": l.flood}.Run(ctx, *only)
		return cmp.Or(err, finished)
	})
	if err := group.Wait(); !errors.Is(err, finished) {
		return err
	}
	return nil
}

func (l *lab) connect(ctx context.Context, notified pgconn.NotificationHandler) (*pgx.Conn, error) {
	config, err := pgx.ParseConfig(l.DSN("postgres"))
	if err != nil {
		return nil, err
	}
	config.OnNotification = notified
	return pgx.ConnectConfig(ctx, config)
}

func quantile(values []float64, q float64) float64 {
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)-1)+0.5)]
}

func milliseconds(since time.Time) float64 { return time.Since(since).Seconds() * 1000 }
