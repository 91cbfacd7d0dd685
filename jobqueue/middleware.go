package jobqueue

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
)

// Meta travels with a job for the use of middleware, such as a trace's id. It is at most 64 KiB as JSON.
// In a claimed job its numbers are of the type [json.Number].
type Meta map[string]any

func decodeMeta(encoded []byte) (meta Meta, err error) {
	if encoded == nil {
		return nil, nil
	}
	decoder := json.NewDecoder(bytes.NewReader(encoded))
	decoder.UseNumber()
	err = decoder.Decode(&meta)
	return meta, err
}

// Middleware runs around every handler of a worker: see [WorkerConfig.Middleware]. It calls next, with
// the context that the handler is to get, and what it returns counts as the handler's error.
type Middleware func(ctx context.Context, job *Job[json.RawMessage], next func(context.Context) error) error

// wrapHandler returns the handler inside the middleware, the first outermost.
func wrapHandler(handler func(context.Context, *attempt) error, middleware []Middleware) func(context.Context, *attempt) error {
	if len(middleware) == 0 {
		return handler
	}
	return func(ctx context.Context, a *attempt) error {
		job, err := newJob[json.RawMessage](a)
		if err != nil {
			return err
		}
		next := func(ctx context.Context) error { return handler(ctx, a) }
		for _, around := range slices.Backward(middleware) {
			inner := next
			next = func(ctx context.Context) error { return around(ctx, job, inner) }
		}
		return next(ctx)
	}
}

// EnqueueFunc adds jobs and returns their ids, in order.
type EnqueueFunc func(ctx context.Context, jobs []Spec) ([]int64, error)

// EnqueueMiddleware runs around each call of an [Enqueuer]. It may change the jobs, whose Meta is never nil, before it calls next.
type EnqueueMiddleware func(ctx context.Context, jobs []Spec, next EnqueueFunc) ([]int64, error)

// Enqueuer has this package's functions that enqueue, with middleware around them. The first is outermost.
type Enqueuer struct {
	Middleware []EnqueueMiddleware
}

// Enqueue is the function [Enqueue] inside the middleware.
func (e Enqueuer) Enqueue(ctx context.Context, db DB, job Spec) (int64, error) {
	return onlyID(e.EnqueueMany(ctx, db, []Spec{job}))
}

// EnqueueSQL is the function [EnqueueSQL] inside the middleware.
func (e Enqueuer) EnqueueSQL(ctx context.Context, db SQLDB, job Spec) (int64, error) {
	return onlyID(e.EnqueueManySQL(ctx, db, []Spec{job}))
}

// EnqueueMany is the function [EnqueueMany] inside the middleware.
func (e Enqueuer) EnqueueMany(ctx context.Context, db DB, jobs []Spec) ([]int64, error) {
	return e.run(ctx, jobs, func(ctx context.Context, jobs []Spec) ([]int64, error) {
		if len(jobs) == 1 {
			return asList(Enqueue(ctx, db, jobs[0]))
		}
		return EnqueueMany(ctx, db, jobs)
	})
}

// EnqueueManySQL is the function [EnqueueManySQL] inside the middleware.
func (e Enqueuer) EnqueueManySQL(ctx context.Context, db SQLDB, jobs []Spec) ([]int64, error) {
	return e.run(ctx, jobs, func(ctx context.Context, jobs []Spec) ([]int64, error) {
		if len(jobs) == 1 {
			return asList(EnqueueSQL(ctx, db, jobs[0]))
		}
		return EnqueueManySQL(ctx, db, jobs)
	})
}

// run gives the middleware copies, so that the caller can use its jobs again.
func (e Enqueuer) run(ctx context.Context, jobs []Spec, next EnqueueFunc) ([]int64, error) {
	jobs = slices.Clone(jobs)
	for i, job := range jobs {
		jobs[i].Meta = Meta{}
		maps.Copy(jobs[i].Meta, job.Meta)
	}
	for _, around := range slices.Backward(e.Middleware) {
		inner := next
		next = func(ctx context.Context, jobs []Spec) ([]int64, error) { return around(ctx, jobs, inner) }
	}
	return next(ctx, jobs)
}

func asList(id int64, err error) ([]int64, error) {
	if err != nil {
		return nil, err
	}
	return []int64{id}, nil
}

func onlyID(ids []int64, err error) (int64, error) {
	if err != nil {
		return 0, err
	}
	if len(ids) != 1 {
		return 0, fmt.Errorf("enqueue: the middleware returned %d ids for one job", len(ids))
	}
	return ids[0], nil
}
