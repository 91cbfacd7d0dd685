package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/jobqueue"
)

const enqueuers = 32

func enqueueRate(ctx context.Context, l *lab) error {
	rates, err := l.compare(ctx, "32 connections that enqueue a job per transaction, while one listens", "commits/s",
		contender{"NOTIFY removed", commitRate(false, idle)},
		contender{"with a scheduler", commitRate(true, schedule)},
		contender{"without one, so that all ring", commitRate(true, idle)})
	if err == nil {
		ratio("with a scheduler / NOTIFY removed", rates[1], rates[0])
	}
	return err
}

func idle(ctx context.Context, _ *pgxpool.Pool) error {
	<-ctx.Done()
	return nil
}

func schedule(ctx context.Context, pool *pgxpool.Pool) error {
	config := pool.Config().ConnConfig
	if *binary == "" {
		return scheduler.NewSupervisor(func(string) *pgx.ConnConfig { return config }, quiet).Run(ctx)
	}
	dsn, _, _ := strings.Cut(config.ConnString(), "&pool_")
	serve := exec.CommandContext(ctx, *binary, "serve", "--upstream", dsn, "--listen", "127.0.0.1:0", "--auth", "trust", "--log-level", "warn")
	serve.Stderr = os.Stderr
	if err := serve.Run(); ctx.Err() == nil {
		return errors.Join(errors.New("serve ended early"), err)
	}
	return nil
}

func commitRate(notify bool, beside func(context.Context, *pgxpool.Pool) error) func(context.Context, *pgxpool.Pool) (float64, error) {
	return func(ctx context.Context, pool *pgxpool.Pool) (rate float64, err error) {
		if err := load(ctx, pool, 0, noKey); err != nil {
			return 0, err
		}
		if !notify {
			if _, err := pool.Exec(ctx, "CREATE OR REPLACE FUNCTION pgherald._ring(channel text) RETURNS boolean LANGUAGE sql RETURN false"); err != nil {
				return 0, err
			}
		}
		err = during(ctx, func(ctx context.Context) error { return beside(ctx, pool) }, func(ctx context.Context) error {
			return during(ctx, func(ctx context.Context) error { return listen(ctx, pool) }, func(ctx context.Context) error {
				time.Sleep(300 * time.Millisecond) // for the scheduler to start
				if _, err := enqueueFor(ctx, pool, 700*time.Millisecond); err != nil {
					return err
				}
				rate, err = enqueueFor(ctx, pool, 3*time.Second)
				return err
			})
		})
		return rate, err
	}
}

func listen(ctx context.Context, pool *pgxpool.Pool) error {
	return pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		_, err := conn.Exec(ctx, "LISTEN pgherald_jobs_bench")
		for err == nil {
			_, err = conn.Conn().WaitForNotification(ctx)
		}
		if ctx.Err() != nil {
			return nil
		}
		return err
	})
}

func enqueueFor(ctx context.Context, pool *pgxpool.Pool, d time.Duration) (float64, error) {
	var commits atomic.Int64
	var all sync.WaitGroup
	failures := make([]error, enqueuers)
	began := time.Now()
	for i := range enqueuers {
		all.Go(func() {
			for failures[i] == nil && time.Since(began) < d {
				_, failures[i] = jobqueue.Enqueue(ctx, pool, jobqueue.Spec{Queue: "bench", Kind: "noop"})
				commits.Add(1)
			}
		})
	}
	all.Wait()
	return float64(commits.Load()) / time.Since(began).Seconds(), errors.Join(failures...)
}
