// Package jobtest helps to test code that enqueues or handles jobs.
//
//	job := jobtest.RequireEnqueued(t, tx, jobqueue.Filter{Kind: "welcome", Args: Welcome{User: 7}})
//	jobtest.Drain(t, pool, worker)
package jobtest

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/jobqueue"
)

// RequireEnqueued returns the one job that matches, and ends the test if there is none or more
// than one. On a transaction it also sees the jobs that are not committed yet.
func RequireEnqueued(t testing.TB, db jobqueue.DB, filter jobqueue.Filter) jobqueue.Record {
	t.Helper()
	filter.Limit = 10
	jobs := list(t, db, filter)
	if len(jobs) == 0 {
		t.Fatalf("no job matches %+v; the latest jobs are:%s", filter, describe(list(t, db, jobqueue.Filter{Limit: 10})))
	} else if len(jobs) > 1 {
		t.Fatalf("more than one job matches %+v:%s", filter, describe(jobs))
	}
	return jobs[0]
}

// RequireNotEnqueued ends the test if a job matches.
func RequireNotEnqueued(t testing.TB, db jobqueue.DB, filter jobqueue.Filter) {
	t.Helper()
	if jobs := list(t, db, filter); len(jobs) > 0 {
		t.Fatalf("jobs match %+v:%s", filter, describe(jobs))
	}
}

// Run calls a handler without a database, for a first attempt, and returns the result that it set and
// its error. The arguments pass through JSON, as they would in the queue. Progress is discarded,
// every step runs, a sleep is over at once, and awaiting a signal returns [jobqueue.ErrSuspended].
func Run[T any](t testing.TB, handler func(context.Context, *jobqueue.Job[T]) error, args T) (result any, err error) {
	t.Helper()
	job := &jobqueue.Job[T]{ID: 1, Attempt: 1, MaxAttempts: 10, AttemptsLeft: 9, CreatedAt: time.Now()}
	encoded, err := json.Marshal(args)
	if err == nil {
		err = json.Unmarshal(encoded, &job.Args)
	}
	if err != nil {
		t.Fatalf("the arguments do not survive JSON: %v", err)
	}
	err = handler(t.Context(), job)
	return job.Result, err
}

// Drain calls [jobqueue.Worker.Drain], and ends the test if an attempt in the database failed
// meanwhile. A test that expects a failure calls that method itself.
func Drain(t testing.TB, db jobqueue.DB, worker *jobqueue.Worker) {
	t.Helper()
	all := jobqueue.Filter{Limit: math.MaxInt32}
	known := map[int64]int{}
	for _, job := range list(t, db, all) {
		known[job.ID] = len(job.Errors)
	}
	if err := worker.Drain(t.Context()); err != nil {
		t.Fatal(err)
	}
	var failed []jobqueue.Record
	for _, job := range list(t, db, all) {
		if len(job.Errors) > known[job.ID] && job.Status != "cancelled" {
			failed = append(failed, job)
		}
	}
	if len(failed) > 0 {
		t.Fatalf("attempts failed:%s", describe(failed))
	}
}

func list(t testing.TB, db jobqueue.DB, filter jobqueue.Filter) []jobqueue.Record {
	t.Helper()
	jobs, err := jobqueue.List(t.Context(), db, filter)
	if err != nil {
		t.Fatal(err)
	}
	return jobs
}

func describe(jobs []jobqueue.Record) string {
	var text strings.Builder
	for _, job := range jobs {
		fmt.Fprintf(&text, "\n  job %d, %s: %s in %s, %.200s", job.ID, job.Status, job.Kind, job.Queue, job.Args)
		if n := len(job.Errors); n > 0 {
			fmt.Fprintf(&text, ": %s", job.Errors[n-1].Error)
		}
	}
	return text.String()
}
