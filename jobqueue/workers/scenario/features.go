package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/jobqueue"
)

var errRollBack = errors.New("roll back")

func announce(name string) jobqueue.Middleware {
	return func(ctx context.Context, job *jobqueue.Job[json.RawMessage], next func(context.Context) error) error {
		fmt.Println(name, job.ID, "began")
		err := next(ctx)
		fmt.Println(name, job.ID, map[bool]string{true: "returned", false: "threw"}[err == nil])
		return err
	}
}

func stamp(ctx context.Context, jobs []jobqueue.Spec, next jobqueue.EnqueueFunc) ([]int64, error) {
	for _, job := range jobs {
		job.Meta["by"] = "middleware"
	}
	return next(ctx, jobs)
}

func effect(ctx context.Context, tx pgx.Tx, name any, job *jobqueue.Job[args]) error {
	if job.Args.Role != "" {
		if _, err := tx.Exec(ctx, "SET LOCAL ROLE "+job.Args.Role); err != nil {
			return err
		}
	}
	_, err := tx.Exec(ctx, "INSERT INTO effects (name, attempt) VALUES ($1, $2)", name, job.Attempt)
	return err
}

func echo(_ context.Context, job *jobqueue.Job[any]) error {
	job.Result = job.Args
	return nil
}

func describe(ctx context.Context, job *jobqueue.Job[args]) error {
	outcomes, err := job.Results(ctx)
	results := [][]any{}
	for _, outcome := range outcomes {
		results = append(results, []any{outcome.ID, outcome.Status, outcome.Result})
	}
	job.Result = map[string]any{
		"key": job.Key, "tenant": job.Tenant, "meta": job.Meta, "left": job.AttemptsLeft, "created": job.CreatedAt.Unix(), "results": results,
	}
	return err
}

func signalled(ctx context.Context, job *jobqueue.Job[args]) error {
	step, payload := "ë", ""
	if err := job.StepTx(ctx, "ë", &step, func(context.Context, pgx.Tx) error { return nil }); err != nil {
		return err
	}
	_, err := job.AwaitSignal(ctx, *job.Args.Name, time.Hour, &payload)
	job.Result = []string{step, payload}
	return err
}

func flow(ctx context.Context, pool *pgxpool.Pool, job *jobqueue.Job[args]) error {
	a, b := job.Attempt, job.Attempt
	err := job.Step(ctx, "a", &a, func(ctx context.Context) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return effect(ctx, tx, "a", job) })
	})
	if err != nil {
		return err
	}
	err = job.StepTx(ctx, "b", &b, func(ctx context.Context, tx pgx.Tx) error {
		if err := effect(ctx, tx, "b", job); err != nil || job.Attempt > 1 {
			return err
		}
		return errRollBack
	})
	if err != nil {
		return err
	}
	if err := job.Sleep(ctx, "nap", 50*time.Millisecond); err != nil {
		return err
	}
	var payload any
	came, err := job.AwaitSignal(ctx, *job.Args.Name, time.Duration(job.Args.Timeout)*time.Millisecond, &payload)
	job.Result = map[string]any{"a": a, "b": b, "payload": payload, "timed_out": !came}
	return err
}

func nested(ctx context.Context, job *jobqueue.Job[args]) error {
	return job.StepTx(ctx, "outer", nil, func(ctx context.Context, tx pgx.Tx) error {
		return job.Step(ctx, "inner", nil, func(ctx context.Context) error { return effect(ctx, tx, job.Args.Name, job) })
	})
}

func own(ctx context.Context, pool *pgxpool.Pool, job *jobqueue.Job[args]) error {
	job.Result = job.Args.Name
	err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if err := effect(ctx, tx, job.Args.Name, job); err != nil {
			return err
		}
		if err := job.Complete(ctx, tx); err != nil || job.Args.How != "roll back" {
			return err
		}
		return errRollBack
	})
	if errors.Is(err, errRollBack) {
		return nil
	}
	return err
}
