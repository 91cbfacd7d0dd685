package jobqueue_test

import (
	"context"
	"fmt"
	"log"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/jobqueue"
)

// Jobs that share a key run one at a time and in order, however many slots are free.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool, closePool := throwawayDatabase(ctx)
	defer closePool()
	if _, _, err := jobqueue.Migrate(ctx, pool); err != nil {
		log.Fatal(err)
	}

	type step struct{ Name string }
	err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		// The application's own writes belong here too: all commit, or none.
		for _, name := range []string{"charge", "pack", "ship"} {
			if _, err := jobqueue.Enqueue(ctx, tx, jobqueue.Spec{Queue: "orders", Kind: "step", Key: "order 7", Args: step{name}}); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}

	worker, err := jobqueue.NewWorker(pool, jobqueue.WorkerConfig{Queues: map[string]int{"orders": 10}})
	if err != nil {
		log.Fatal(err)
	}
	jobqueue.Handle(worker, "step", func(_ context.Context, job *jobqueue.Job[step]) error {
		fmt.Println(job.Key, job.Args.Name)
		if job.Args.Name == "ship" {
			stop()
		}
		return nil
	})
	if err := worker.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output:
	// order 7 charge
	// order 7 pack
	// order 7 ship
}

// A consumer of an at-least-once source records each message with its effects.
func ExampleOnce() {
	ctx := context.Background()
	pool, closePool := throwawayDatabase(ctx)
	defer closePool()
	if _, _, err := jobqueue.Migrate(ctx, pool); err != nil {
		log.Fatal(err)
	}

	for _, message := range []string{"m1", "m2", "m1"} {
		err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			first, err := jobqueue.Once(ctx, tx, "billing", message)
			if first {
				fmt.Println("billed", message) // the effects go here, on tx
			}
			return err
		})
		if err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// billed m1
	// billed m2
}

// throwawayDatabase stands for pgxpool.New with the application's DSN.
func throwawayDatabase(ctx context.Context) (*pgxpool.Pool, func()) {
	server, err := localpg.Start(ctx, localpg.Options{})
	if err != nil {
		log.Fatal(err)
	}
	pool, err := pgxpool.New(ctx, server.DSN("postgres"))
	if err != nil {
		log.Fatal(err)
	}
	return pool, func() {
		pool.Close()
		if err := server.Close(); err != nil {
			log.Fatal(err)
		}
	}
}
