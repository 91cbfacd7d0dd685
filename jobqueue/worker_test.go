package jobqueue

import (
	"context"
	"database/sql"
	"errors"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const unfinishedSQL = "SELECT count(*) FROM pgherald.jobs WHERE status IN ('pending', 'in_progress')"

func TestEveryEndOfAHandlerIsRecorded(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.configure('retry_base', '10 ms')")
	// Neither the session's isolation level nor pgx's query mode may matter to the worker.
	w := fixtureAt(t, f.dsn+"&default_transaction_isolation=serializable&default_query_exec_mode=simple_protocol").
		worker(WorkerConfig{Timeout: time.Second})
	type args struct{ N int }
	cases := []struct {
		kind    string
		handler func(context.Context, *Job[args]) error
		want    string // status, attempt and errors
	}{
		{"fine", func(_ context.Context, j *Job[args]) error {
			if j.Args.N != 7 || j.Key != "fine" || j.Queue != "q" || j.MaxAttempts != 2 || j.CreatedAt.IsZero() {
				t.Errorf("got %+v", j)
			}
			return nil
		}, "completed 1"},
		{"second time", func(_ context.Context, j *Job[args]) error { return map[int]error{1: errors.New("no")}[j.Attempt] }, "completed 2 no"},
		{"binary", func(context.Context, *Job[args]) error { return errors.New("a\x00\xff") }, "failed 2 a\uFFFD\uFFFD a\uFFFD\uFFFD"},
		{"panic", func(context.Context, *Job[args]) error { panic("boom") }, "failed 2 panic: boom%worker_test.go%"},
		{"goexit", func(context.Context, *Job[args]) error { runtime.Goexit(); return nil }, "failed 2 the handler called runtime.Goexit%"},
		{"slow", func(ctx context.Context, _ *Job[args]) error { <-ctx.Done(); return ctx.Err() }, "failed 2 %timeout passed%"},
		{"give up", func(context.Context, *Job[args]) error { return GiveUp(errors.New("never")) }, "failed 1 never"},
		{"release", func(_ context.Context, j *Job[args]) error {
			if j.Attempt < 4 {
				return Release(time.Millisecond)
			}
			return nil
		}, "completed 4"},
		{"unknown", nil, `failed 2 the worker has no handler for the kind "unknown"%`},
	}
	for _, c := range cases {
		if c.handler != nil {
			Handle(w, c.kind, c.handler)
		}
		f.add(Spec{Kind: c.kind, Key: c.kind, Args: args{7}, MaxAttempts: 2})
	}
	undecodable := f.add(Spec{Kind: "fine", Args: map[string]string{"N": "seven"}})
	f.background(w.Run)
	f.Await("0", unfinishedSQL)
	const summary = `concat_ws(' ', status, attempt, (SELECT string_agg(e->>'error', ' ') FROM jsonb_array_elements(errors) e))`
	for _, c := range cases {
		f.Expect("as wanted", "SELECT CASE WHEN s LIKE $2 THEN 'as wanted' ELSE s END FROM pgherald.jobs, "+summary+" s WHERE key = $1", c.kind, c.want)
	}
	f.Expect("true", `SELECT args->>'N' = 'seven' AND `+summary+` LIKE 'failed 1 the arguments do not decode%' FROM pgherald.jobs WHERE id = $1`, undecodable)
}

func TestAWorkerClaimsOnlyForFreeSlots(t *testing.T) {
	f := newFixture(t)
	w := f.worker(WorkerConfig{Queues: map[string]int{"q": 3, "other": 1}})
	started, proceed := make(chan string, 20), make(chan struct{})
	Handle(w, "k", func(_ context.Context, job *Job[any]) error {
		if started <- job.Queue; job.Queue == "q" {
			<-proceed
		}
		return nil
	})
	f.Exec("SELECT pgherald.enqueue('q', 'k') FROM generate_series(1, 10)")
	f.background(w.Run)
	defer close(proceed)
	const counts = "SELECT (in_progress, completed) FROM pgherald.queue_stats() WHERE queue = 'q'"
	for range 3 {
		receive(t, started)
	}
	f.add(Spec{Queue: "other"})
	if queue := receive(t, started); queue != "other" {
		t.Fatal("a fourth job started")
	}
	f.Expect("(3,0)", counts)
	proceed <- struct{}{}
	receive(t, started)
	f.Expect("(3,1)", counts)
}

// claimCounter counts the transactions that claim.
type claimCounter struct{ atomic.Int64 }

func (*claimCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}
func (*claimCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}
func (*claimCounter) TraceBatchStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceBatchStartData) context.Context {
	return ctx
}
func (*claimCounter) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData) {}
func (c *claimCounter) TraceBatchQuery(_ context.Context, _ *pgx.Conn, data pgx.TraceBatchQueryData) {
	if strings.Contains(data.SQL, "_exchange") && len(data.Args) > 0 && data.Args[0] == "q" {
		c.Add(1)
	}
}

func TestCompletionsAreBatchedAndAnIdleWorkerSendsNoClaims(t *testing.T) {
	f := newFixture(t)
	var claims claimCounter
	config := f.pool.Config()
	config.BeforeConnect = func(_ context.Context, c *pgx.ConnConfig) error { c.Tracer = &claims; return nil }
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	f.OK(err)
	t.Cleanup(pool.Close)
	w, err := NewWorker(pool, WorkerConfig{Queues: map[string]int{"q": 500, "clock": 1}})
	f.OK(err)
	w.remind = 20 * time.Millisecond
	Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
	f.Exec("SELECT pgherald.enqueue('q', 'k', key => (i % 300)::text) FROM generate_series(1, 1500) i")
	f.background(w.Run)
	f.Await("0", unfinishedSQL)
	if n := claims.Load(); n == 0 || n > 500 {
		t.Fatalf("%d transactions for 1500 jobs", n)
	}
	passes := func(d time.Duration) {
		f.Await("completed", statusSQL, f.add(Spec{Queue: "clock", RunAt: time.Now().Add(d)}))
	}
	passes(100 * time.Millisecond)
	before := claims.Load()
	passes(1500 * time.Millisecond)
	if n := claims.Load() - before; n > 1 { // one may have been on its way
		t.Fatalf("%d claims on an empty queue", n)
	}
}

func TestTransactionalEffectsHappenOnceAcrossATakeover(t *testing.T) {
	f := newFixture(t)
	f.Exec("CREATE TABLE effects (attempt int)")
	w := f.worker(WorkerConfig{})
	started, proceed := make(chan struct{}), make(chan struct{})
	HandleTx(w, "k", func(ctx context.Context, tx pgx.Tx, job *Job[any]) error {
		_, err := tx.Exec(ctx, "INSERT INTO effects VALUES ($1)", job.Attempt)
		if job.Attempt == 1 {
			close(started)
			<-proceed
		}
		return err
	})
	id := f.add(Spec{Key: "a"})
	stop := f.background(w.Run)
	receive(t, started)
	f.Exec("SELECT pgherald._fire_timers('q', now() + '1 hour')")
	f.Await("completed", statusSQL, id)
	close(proceed)
	f.OK(stop())
	f.Expect("{2}", "SELECT array_agg(attempt) FROM effects")
}

func TestCompletionInATransactionThatRollsBackIsAFailure(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.configure('retry_base', '0')")
	db, err := sql.Open("pgx", f.dsn)
	f.OK(err)
	defer func() { f.OK(db.Close()) }()
	w := f.worker(WorkerConfig{})
	Handle(w, "k", func(ctx context.Context, job *Job[any]) error {
		tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelSerializable})
		if err != nil {
			return err
		}
		if first, err := OnceSQL(ctx, tx, "c", "m"); !first {
			t.Errorf("attempt %d found the message recorded: %v", job.Attempt, err)
		}
		if err := job.CompleteSQL(ctx, tx); err != nil || job.Attempt == 1 {
			return errors.Join(err, tx.Rollback())
		}
		return tx.Commit()
	})
	id := f.add(Spec{})
	f.background(w.Run)
	f.Await("completed", statusSQL, id)
	f.Expect("true", "SELECT attempt = 2 AND errors->0->>'error' LIKE '%did not commit' FROM pgherald.jobs")
}

func TestAnOpenTransactionOnOneJobDoesNotStopTheWorker(t *testing.T) {
	f := newFixture(t)
	w := f.worker(WorkerConfig{})
	started, proceed := make(chan struct{}), make(chan struct{})
	Handle(w, "held", func(context.Context, *Job[any]) error { close(started); <-proceed; return nil })
	Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
	held := f.add(Spec{Kind: "held", Key: "a"})
	f.background(w.Run)
	receive(t, started)
	tx := f.begin("")
	_, err := Cancel(t.Context(), tx, held)
	f.OK(err)
	close(proceed)
	for range 3 {
		f.Await("completed", statusSQL, f.add(Spec{Key: "b"}))
	}
	f.OK(tx.Rollback(t.Context()))
	f.Await("(completed,1)", "SELECT (status, attempt) FROM pgherald.jobs WHERE id = $1", held)
}

func TestHeartbeatsKeepALongJobAndNoticeItsCancellation(t *testing.T) {
	f := newFixture(t)
	w := f.worker(WorkerConfig{Lease: 4 * time.Second})
	cause := make(chan error, 1)
	Handle(w, "long", func(ctx context.Context, _ *Job[any]) error {
		<-ctx.Done()
		cause <- context.Cause(ctx)
		return nil
	})
	Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
	long, next := f.add(Spec{Kind: "long", Key: "a"}), f.add(Spec{Key: "a"})
	f.background(w.Run)
	f.Await("true", "SELECT due < now() - interval '200 ms' AND state = 'running' FROM pgherald._heads WHERE id = $1", long)
	f.Expect("(in_progress,1)", "SELECT (status, attempt) FROM pgherald.jobs WHERE id = $1", long)
	f.Exec("SELECT pgherald.cancel($1)", long)
	if err := receive(t, cause); !errors.Is(err, ErrLeaseLost) {
		t.Fatal(err)
	}
	f.Await("completed", statusSQL, next)
	f.Expect("cancelled", statusSQL, long)
}

func TestAHandlerThatIgnoresItsTimeoutLosesTheJob(t *testing.T) {
	f := newFixture(t)
	w := f.worker(WorkerConfig{Lease: 200 * time.Millisecond, Timeout: 50 * time.Millisecond})
	stuck := make(chan struct{})
	defer close(stuck)
	Handle(w, "k", func(_ context.Context, job *Job[any]) error {
		if job.Attempt == 1 {
			<-stuck
		}
		return nil
	})
	id := f.add(Spec{MaxAttempts: 1000})
	f.background(w.Run)
	f.Await("completed", statusSQL, id)
}

func TestShutdownLetsHandlersFinishAndReleasesTheRest(t *testing.T) {
	f := newFixture(t)
	w := f.worker(WorkerConfig{Queues: map[string]int{"q": 2}, ShutdownTimeout: 300 * time.Millisecond})
	ctx, shutDown := context.WithCancel(t.Context())
	defer shutDown()
	started := make(chan struct{}, 3)
	Handle(w, "brief", func(context.Context, *Job[any]) error { started <- struct{}{}; <-ctx.Done(); return nil })
	Handle(w, "endless", func(ctx context.Context, _ *Job[any]) error { started <- struct{}{}; <-ctx.Done(); return ctx.Err() })
	f.add(Spec{Kind: "brief", Key: "a"})
	f.add(Spec{Kind: "endless", MaxAttempts: 1})
	f.add(Spec{Kind: "brief", Key: "a"})
	stop := f.background(func(context.Context) error { return w.Run(ctx) })
	receive(t, started)
	receive(t, started)
	shutDown()
	f.OK(stop())
	f.Expect("completed 1 [],pending 1 [],pending 0 []", "SELECT string_agg(concat_ws(' ', status, attempt, errors), ',' ORDER BY id) FROM pgherald.jobs")
	f.claims(2, 3)
}

func TestAWorkerOutlastsACrashOfPostgres(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t, localpg.Options{})
	f := fixtureAt(t, server.DSN("postgres")).migrated()
	w := f.worker(WorkerConfig{Lease: time.Second})
	started, cause := make(chan struct{}), make(chan error, 1)
	Handle(w, "k", func(ctx context.Context, job *Job[any]) error {
		if job.ID == 1 && job.Attempt == 1 {
			close(started)
			<-ctx.Done()
			cause <- context.Cause(ctx)
		}
		return ctx.Err()
	})
	f.add(Spec{Key: "a"})
	f.background(w.Run)
	receive(t, started)
	server.Crash()
	if err := receive(t, cause); !errors.Is(err, ErrLeaseLost) {
		t.Fatalf("the handler was stopped by %v", err)
	}
	f.OK(server.Restart(t.Context()))
	f.pool.Reset()
	f.add(Spec{Key: "a"})
	f.Await("0", unfinishedSQL)
}

func TestAWorkerCatchesUpOnWhatRangWhileItWasAway(t *testing.T) {
	f := newFixture(t)
	w := fixtureAt(t, f.dsn+"&application_name=worker").worker(WorkerConfig{DisableScheduler: true})
	Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
	f.background(w.Run)
	f.Await("completed", statusSQL, f.add(Spec{}))
	tx := f.begin("")
	id, err := Enqueue(t.Context(), tx, Spec{Queue: "q", Kind: "k"})
	f.OK(err)
	_, err = tx.Exec(t.Context(), "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'worker'; COMMIT")
	f.OK(err)
	f.Await("completed", statusSQL, id)
}

func TestPollingFindsAJobThatNeverRang(t *testing.T) {
	f := newFixture(t)
	f.Exec("CREATE OR REPLACE FUNCTION pgherald._ring(channel text) RETURNS boolean LANGUAGE sql RETURN false")
	w := f.worker(WorkerConfig{DisableScheduler: true, PollInterval: 20 * time.Millisecond})
	Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
	f.background(w.Run)
	for range 3 {
		f.Await("completed", statusSQL, f.add(Spec{}))
	}
}

func TestAWorkerThatCannotWorkSaysWhy(t *testing.T) {
	t.Parallel()
	f := emptyFixture(t)
	queue := map[string]int{"q": 1}
	for message, config := range map[string]WorkerConfig{
		"at least one queue":                      {},
		`a-z, 0-9 and _, got "Q"`:                 {Queues: map[string]int{"Q": 1}},
		"between 1 and " + strconv.Itoa(maxSlots): {Queues: map[string]int{"q": 0}},
		"Lease must be between 100ms and 7 days":  {Queues: queue, Lease: -time.Second},
	} {
		if _, err := NewWorker(f.pool, config); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("got %v, want %q", err, message)
		}
	}
	if err := f.worker(WorkerConfig{}).Run(t.Context()); err == nil || !strings.Contains(err.Error(), "no handlers") {
		t.Error(err)
	}
	w := f.worker(WorkerConfig{})
	Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
	if err := w.Run(t.Context()); !errors.Is(err, ErrNoSchema) {
		t.Error(err)
	}
}
