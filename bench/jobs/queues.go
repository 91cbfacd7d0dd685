package main

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/pgherald/pgherald/jobqueue"
)

const slots = 2000

type noop struct {
	N int `json:"n"`
}

func (noop) Kind() string { return "noop" }

// queue is a loaded queue whose workers have yet to start. Both kinds keep their finished jobs.
type queue struct {
	enqueue     func(ctx context.Context, n int) error
	enqueueMany func(ctx context.Context, count int) error
	work        func(ctx context.Context) error // until ctx ends
	unfinished  string                          // a query: is any job not recorded as completed?
}

// opener loads n jobs, and prepares workers that call handled with each job's number.
type opener func(ctx context.Context, pool *pgxpool.Pool, n int, handled func(n int)) (queue, error)

func ours(key func(i int) string) opener {
	return func(ctx context.Context, pool *pgxpool.Pool, n int, handled func(int)) (queue, error) {
		if err := load(ctx, pool, n, key); err != nil {
			return queue{}, err
		}
		worker, err := jobqueue.NewWorker(pool, jobqueue.WorkerConfig{Queues: map[string]int{"bench": slots}, Logger: quiet})
		if err != nil {
			return queue{}, err
		}
		jobqueue.Handle(worker, "noop", func(_ context.Context, job *jobqueue.Job[noop]) error {
			handled(job.Args.N)
			return nil
		})
		return queue{
			enqueue: func(ctx context.Context, n int) error {
				_, err := jobqueue.Enqueue(ctx, pool, jobqueue.Spec{Queue: "bench", Kind: "noop", Args: noop{n}, Key: key(n)})
				return err
			},
			enqueueMany: func(ctx context.Context, count int) error {
				jobs := make([]jobqueue.Spec, count)
				for i := range jobs {
					jobs[i] = jobqueue.Spec{Queue: "bench", Kind: "noop", Args: noop{n}, Key: key(n)}
					n++
				}
				_, err := jobqueue.EnqueueMany(ctx, pool, jobs)
				return err
			},
			work:       worker.Run,
			unfinished: "SELECT EXISTS (SELECT FROM pgherald._heads)",
		}, nil
	}
}

// tunedRiver has as many workers as we do, and the shortest cooldown between fetches that River allows.
func tunedRiver(ctx context.Context, pool *pgxpool.Pool, n int, handled func(int)) (queue, error) {
	driver := riverpgxv5.New(pool)
	migrator, err := rivermigrate.New(driver, &rivermigrate.Config{Logger: quiet})
	if err != nil {
		return queue{}, err
	}
	if _, err := migrator.Migrate(ctx, rivermigrate.DirectionUp, nil); err != nil {
		return queue{}, err
	}
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(func(_ context.Context, job *river.Job[noop]) error {
		handled(job.Args.N)
		return nil
	}))
	client, err := river.NewClient(driver, &river.Config{
		Queues:        map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: slots}},
		FetchCooldown: time.Millisecond, FetchPollInterval: 20 * time.Millisecond, Workers: workers, Logger: quiet,
	})
	if err != nil {
		return queue{}, err
	}
	enqueueMany := func(ctx context.Context, count int) error {
		jobs := make([]river.InsertManyParams, count)
		for i := range jobs {
			jobs[i].Args = noop{i}
		}
		_, err := client.InsertManyFast(ctx, jobs)
		return err
	}
	if n > 0 {
		if err := enqueueMany(ctx, n); err != nil {
			return queue{}, err
		}
	}
	_, err = pool.Exec(ctx, "VACUUM ANALYZE")
	return queue{
		enqueue: func(ctx context.Context, n int) error {
			_, err := client.Insert(ctx, noop{n}, nil)
			return err
		},
		enqueueMany: enqueueMany,
		work: func(ctx context.Context) error {
			if err := client.Start(context.WithoutCancel(ctx)); err != nil {
				return err
			}
			<-ctx.Done()
			return client.Stop(context.WithoutCancel(ctx))
		},
		unfinished: "SELECT EXISTS (SELECT FROM river_job WHERE state IN ('available', 'running'))",
	}, err
}

// during runs measure while service runs, and stops it early if service fails.
func during(ctx context.Context, service, measure func(context.Context) error) error {
	ctx, stop := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() {
		defer stop()
		ended <- service(ctx)
	}()
	err := measure(ctx)
	stop()
	if failure := <-ended; failure != nil {
		return failure
	}
	return err
}

func await[T any](ctx context.Context, events <-chan T) (event T, err error) {
	select {
	case event = <-events:
		return event, nil
	case <-ctx.Done():
		return event, ctx.Err()
	}
}
