package jobtest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// failing records why a helper ended the test.
type failing struct {
	testing.TB
	message string
}

func (f *failing) Fatalf(format string, args ...any) {
	f.message = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func wantFailure(t *testing.T, text string, helper func(testing.TB)) {
	t.Helper()
	f, done := &failing{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		helper(f)
	}()
	if <-done; !strings.Contains(f.message, text) {
		t.Errorf("got the failure %q, want %q", f.message, text)
	}
}

type welcome struct {
	User   int
	hidden int
}

func TestRunPassesArgumentsThroughJSON(t *testing.T) {
	result, err := Run(t, func(ctx context.Context, job *jobqueue.Job[welcome]) error {
		job.Result = job.Args.User + job.Args.hidden
		return job.Progress(ctx, 1)
	}, welcome{User: 7, hidden: 1})
	if result != 7 || err != nil {
		t.Fatal(result, err)
	}
}

func TestEnqueuedJobsAreFoundAndDrained(t *testing.T) {
	ok := func(_ any, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	pool, err := pgxpool.New(t.Context(), pgtest.Shared(t).DSN("postgres"))
	ok(nil, err)
	defer pool.Close()
	ok(pool.Exec(t.Context(), jobqueue.MigrationSQL()))
	worker, err := jobqueue.NewWorker(pool, jobqueue.WorkerConfig{Queues: map[string]int{"mail": 1, "audit": 2}, Logger: slog.New(slog.DiscardHandler)})
	ok(nil, err)
	jobqueue.Handle(worker, "welcome", func(ctx context.Context, job *jobqueue.Job[welcome]) error {
		_, err := jobqueue.Enqueue(ctx, pool, jobqueue.Spec{Queue: "audit", Kind: "note", Args: job.Args.User, After: jobqueue.AllOf(job.ID)})
		return err
	})
	jobqueue.Handle(worker, "note", func(_ context.Context, job *jobqueue.Job[int]) error {
		return map[int]error{0: errors.New("nobody")}[job.Args]
	})

	for user := 1; user <= 2; user++ {
		ok(jobqueue.Enqueue(t.Context(), pool, jobqueue.Spec{Queue: "mail", Kind: "welcome", Args: welcome{User: user}}))
	}
	if job := RequireEnqueued(t, pool, jobqueue.Filter{Kind: "welcome", Args: welcome{User: 2}}); job.ID != 2 {
		t.Fatalf("found %+v", job)
	}
	wantFailure(t, "more than one", func(t testing.TB) { RequireEnqueued(t, pool, jobqueue.Filter{Queue: "mail"}) })
	wantFailure(t, `job 1, pending: welcome in mail, {"User": 1}`, func(t testing.TB) { RequireEnqueued(t, pool, jobqueue.Filter{Kind: "note"}) })
	wantFailure(t, "jobs match", func(t testing.TB) { RequireNotEnqueued(t, pool, jobqueue.Filter{Status: "pending"}) })

	Drain(t, pool, worker)
	RequireNotEnqueued(t, pool, jobqueue.Filter{Status: "pending"})
	RequireEnqueued(t, pool, jobqueue.Filter{Kind: "note", Args: 2, Status: "completed"})

	ok(jobqueue.Enqueue(t.Context(), pool, jobqueue.Spec{Queue: "mail", Kind: "welcome", Args: welcome{}}))
	wantFailure(t, "note in audit, 0: nobody", func(t testing.TB) { Drain(t, pool, worker) })
}
