// Scenario is the Go side of the scenarios in jobqueue/workers: scenario work|enqueue|tail DSN [ARGUMENT]
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/channels"
)

func main() {
	if err := run(os.Args[1], os.Args[2], os.Args[len(os.Args)-1]); err != nil {
		log.Fatal(err)
	}
}

func run(command, dsn, argument string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	pool, err := pgxpool.New(ctx, dsn)
	if err != nil {
		return err
	}
	defer pool.Close()
	return map[string]func(context.Context, *pgxpool.Pool, string) error{"work": work, "enqueue": enqueue, "tail": tail}[command](ctx, pool, argument)
}

type args struct {
	Name     *string
	Wait     bool
	Failures int
	How      string
	Role     string
	Timeout  int
}

func work(ctx context.Context, pool *pgxpool.Pool, milliseconds string) error {
	lease, err := time.ParseDuration(milliseconds + "ms")
	if err != nil {
		return err
	}
	worker, err := jobqueue.NewWorker(pool, jobqueue.WorkerConfig{Queues: map[string]int{"q": 4}, Lease: lease, ShutdownTimeout: time.Second,
		Middleware: []jobqueue.Middleware{announce("outer"), announce("inner")}})
	if err != nil {
		return err
	}
	jobqueue.HandleTx(worker, "record", record)
	jobqueue.Handle(worker, "linger", linger)
	jobqueue.Handle(worker, "end", end)
	jobqueue.Handle(worker, "echo", echo)
	jobqueue.Handle(worker, "describe", describe)
	jobqueue.Handle(worker, "signalled", signalled)
	jobqueue.Handle(worker, "nested", nested)
	jobqueue.Handle(worker, "flow", func(ctx context.Context, job *jobqueue.Job[args]) error { return flow(ctx, pool, job) })
	jobqueue.Handle(worker, "own", func(ctx context.Context, job *jobqueue.Job[args]) error { return own(ctx, pool, job) })
	return worker.Run(ctx)
}

func record(ctx context.Context, tx pgx.Tx, job *jobqueue.Job[args]) error {
	job.Result = map[string]any{"name": job.Args.Name}
	if job.Args.How == "bad result" {
		job.Result = "\x00"
	}
	write := func(ctx context.Context) error { return effect(ctx, tx, job.Args.Name, job) }
	var err error
	if job.Args.How == "step" {
		err = job.Step(ctx, "inner", nil, write)
	} else {
		err = write(ctx)
	}
	if err == nil && job.Args.How == "await" {
		_, err = job.AwaitSignal(ctx, *job.Args.Name, time.Hour, nil)
	}
	if err == nil && job.Args.Wait {
		_, err = tx.Exec(ctx, "SELECT pg_advisory_xact_lock_shared(1)")
	}
	if err == nil && job.Attempt <= job.Args.Failures {
		err = errors.New("it's\x00broken")
	}
	return err
}

func linger(ctx context.Context, job *jobqueue.Job[args]) error {
	if err := job.Progress(ctx, map[string]int{"attempt": job.Attempt}); err != nil {
		return err
	}
	<-ctx.Done()
	fmt.Println("interrupted", job.ID)
	return ctx.Err()
}

func end(_ context.Context, job *jobqueue.Job[args]) error {
	switch how := job.Args.How; {
	case how == "give up":
		return jobqueue.GiveUp(errors.New("no use €"))
	case how == "release" && job.Attempt == 1:
		return jobqueue.Release(20 * time.Millisecond)
	case how == "bad result":
		job.Result = "\x00"
	default:
		job.Result = job.Key
	}
	return nil
}

func enqueue(ctx context.Context, pool *pgxpool.Pool, _ string) error {
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()
	enqueuer := jobqueue.Enqueuer{Middleware: []jobqueue.EnqueueMiddleware{stamp}}
	for _, end := range []string{"ROLLBACK", "COMMIT"} {
		if _, err := conn.Exec(ctx, "BEGIN"); err != nil {
			return err
		}
		id, err := enqueuer.Enqueue(ctx, conn, jobqueue.Spec{Queue: "q", Kind: "k", Args: []any{end, "Zoë", 1<<62 + 1}, Key: "é'",
			Priority: -1, MaxAttempts: 3, RunAt: time.Date(2100, 1, 2, 3, 4, 5, 0, time.UTC), UniqueKey: "u",
			Tenant: "€", IfFailed: jobqueue.RunIfFailed})
		_, notSignalled := jobqueue.Signal(ctx, conn, "é", end+" €")
		if err := errors.Join(err, notSignalled, channels.Publish(ctx, conn, "a", end+" é"), channels.Notify(ctx, conn, "b", end)); err != nil {
			return err
		}
		fmt.Println("enqueued", id)
		if _, err := conn.Exec(ctx, end); err != nil {
			return err
		}
	}
	return nil
}

func tail(ctx context.Context, pool *pgxpool.Pool, after string) error {
	start := channels.Start{OnStart: func(cursor string) error {
		_, err := fmt.Println("cursor", cursor)
		return err
	}}
	switch position, err := strconv.ParseInt(after, 10, 64); {
	case err == nil:
		start.Position = position
	case after == "oldest":
		start.Position = channels.Oldest
	case after == "latest":
		start.Position = channels.Latest
	default:
		start.Cursor = after
	}
	for message, err := range channels.New(pool).Follow(ctx, `A "b`, start) {
		switch {
		case err == nil:
			fmt.Println("cursor", message.Cursor)
			fmt.Printf("message %d %.10s %d\n", message.Position, message.Payload, len(message.Payload))
		case errors.Is(err, channels.ErrPruned):
			fmt.Println("pruned")
		case errors.Is(err, channels.ErrAhead):
			fmt.Println("ahead")
		case ctx.Err() == nil:
			return err
		}
	}
	return nil
}
