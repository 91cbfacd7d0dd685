// A pgherald worker in Go: go run . DSN QUEUE
//
// Each job's effects and its completion are one transaction, so they happen once.
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/jobqueue"
)

type greeting struct {
	Name *string `json:"name"`
}

func greet(ctx context.Context, tx pgx.Tx, job *jobqueue.Job[greeting]) error {
	_, err := tx.Exec(ctx, "INSERT INTO greetings (name) VALUES ($1)", job.Args.Name)
	return err
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	if len(args) != 2 {
		return errors.New("usage: go run . DSN QUEUE")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	pool, err := pgxpool.New(ctx, args[0])
	if err != nil {
		return err
	}
	defer pool.Close()
	worker, err := jobqueue.NewWorker(pool, jobqueue.WorkerConfig{Queues: map[string]int{args[1]: 10}})
	if err != nil {
		return err
	}
	jobqueue.HandleTx(worker, "greet", greet)
	return worker.Run(ctx)
}
