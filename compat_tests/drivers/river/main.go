// Command river migrates, enqueues and works jobs with River, on the server
// that libpq's variables name. It is a module of its own so that River stays
// out of the dependencies of pgherald.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

type numbered struct{ N int }

func (numbered) Kind() string { return "numbered" }

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	pool, err := pgxpool.New(ctx, "pool_max_conns=10")
	if err != nil {
		return err
	}
	defer pool.Close()
	migrator, err := rivermigrate.New(riverpgxv5.New(pool), nil)
	if err != nil {
		return err
	}
	if _, err := migrator.Migrate(ctx, rivermigrate.DirectionUp, nil); err != nil {
		return err
	}

	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(func(context.Context, *river.Job[numbered]) error { return nil }))
	// With so rare a poll, only a notification can start a job in time.
	worker, err := river.NewClient(riverpgxv5.New(pool), &river.Config{
		Workers: workers, Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 20}},
		FetchCooldown: time.Millisecond, FetchPollInterval: time.Hour,
	})
	if err != nil {
		return err
	}
	completed, unsubscribe := worker.Subscribe(river.EventKindJobCompleted)
	defer unsubscribe()
	if err := worker.Start(ctx); err != nil {
		return err
	}
	for n := 0; n < 10 && err == nil; n++ {
		err = enqueueAndAwait(ctx, pool, n, completed)
	}
	return errors.Join(err, worker.Stop(ctx))
}

func enqueueAndAwait(ctx context.Context, pool *pgxpool.Pool, n int, completed <-chan *river.Event) error {
	// A client that has just notified stays silent for a while, so each job gets a new one.
	inserter, err := river.NewClient(riverpgxv5.New(pool), &river.Config{})
	if err != nil {
		return err
	}
	var id int64
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		inserted, err := inserter.InsertTx(ctx, tx, numbered{n}, nil)
		if err == nil {
			id = inserted.Job.ID
		}
		return err
	})
	if err != nil {
		return err
	}
	select {
	case event := <-completed:
		if event.Job.ID != id {
			return fmt.Errorf("job %d completed in place of %d", event.Job.ID, id)
		}
		return nil
	case <-ctx.Done():
		return fmt.Errorf("job %d did not run: %w", id, ctx.Err())
	}
}
