package jobqueue_test

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/jobtest"
)

// blocksOfTheManual returns the blocks of code in one language, without the whole programs.
func blocksOfTheManual(t *testing.T, language string) (blocks []string) {
	manual, err := os.ReadFile("../docs/jobs.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(manual), -1) {
		if !strings.HasPrefix(match[1], "package ") {
			blocks = append(blocks, match[1])
		}
	}
	if len(blocks) == 0 {
		t.Fatalf("docs/jobs.md has no %s", language)
	}
	return blocks
}

func TestManualHasOnlyGoThatThisFileRuns(t *testing.T) {
	source, err := os.ReadFile("manual_test.go")
	if err != nil {
		t.Fatal(err)
	}
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	for _, block := range blocksOfTheManual(t, "go") {
		for paragraph := range strings.SplitSeq(block, "\n\n") {
			if !strings.Contains(words(string(source)), words(paragraph)) {
				t.Errorf("no test runs this part of docs/jobs.md:\n%s", paragraph)
			}
		}
	}
}

// reader is what the manual's recipes take for granted.
type reader struct {
	*testing.T
	pool *pgxpool.Pool
}

func newReader(t *testing.T) reader {
	t.Parallel()
	server := pgtest.Shared(t)
	pool, err := pgxpool.New(t.Context(), server.DSN(pgtest.Database(t, server)))
	r := reader{t, pool}
	r.check(err)
	t.Cleanup(pool.Close)
	_, _, err = jobqueue.Migrate(t.Context(), pool)
	r.check(err)
	return r
}

func (r reader) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r reader) exec(sql string) {
	r.Helper()
	_, err := r.pool.Exec(r.Context(), sql)
	r.check(err)
}

func (r reader) expect(want, sql string) {
	r.Helper()
	var got string
	r.check(r.pool.QueryRow(r.Context(), "SELECT coalesce(("+sql+")::text, '')").Scan(&got))
	if got != want {
		r.Errorf("%s: got %q, want %q", sql, got, want)
	}
}

func (r reader) worker(queue string, config jobqueue.WorkerConfig) *jobqueue.Worker {
	config.Queues = map[string]int{queue: 4}
	worker, err := jobqueue.NewWorker(r.pool, config)
	r.check(err)
	return worker
}

func TestManualSQL(t *testing.T) {
	r := newReader(t)
	for _, block := range blocksOfTheManual(t, "sql") {
		r.exec(block)
	}
	r.expect("1", "SELECT count(*) FROM pgherald.jobs WHERE queue = 'search'")
	r.exec("SELECT pgherald.enqueue('export', 'csv', tenant => name) FROM unnest('{acme,other}'::text[]) name, generate_series(1, 30)")
	r.exec("SELECT pgherald.claim('export', 100)")
	for tenant, running := range map[string]string{"acme": "20", "other": "2"} {
		r.expect(running, "SELECT count(*) FROM pgherald.jobs WHERE status = 'in_progress' AND tenant = '"+tenant+"'")
	}
}

func TestManualCompensation(t *testing.T) {
	type Trip struct{}
	for failing, want := range map[string]struct{ statuses, cancelled string }{
		"nothing":     {"{completed,completed,completed}", ""},
		"book_hotel":  {"{failed,cancelled,completed}", ""},
		"book_flight": {"{completed,failed,completed}", `"book_hotel"`},
	} {
		t.Run(failing, func(t *testing.T) {
			r := newReader(t)
			ctx, check, worker := t.Context(), r.check, r.worker("trips", jobqueue.WorkerConfig{})
			for _, kind := range []string{"book_hotel", "book_flight"} {
				jobqueue.Handle(worker, kind, func(_ context.Context, job *jobqueue.Job[Trip]) error {
					if kind == failing {
						return jobqueue.GiveUp(errors.New("full"))
					}
					job.Result = kind
					return nil
				})
			}
			var cancelled string
			cancelBooking := func(_ context.Context, booking json.RawMessage) error {
				cancelled += string(booking)
				return nil
			}
			tx, err := r.pool.Begin(ctx)
			check(err)
			defer func() { _ = tx.Rollback(ctx) }()

			hotel, err := jobqueue.Enqueue(ctx, tx, jobqueue.Spec{Queue: "trips", Kind: "book_hotel"})
			check(err)
			flight, err := jobqueue.Enqueue(ctx, tx, jobqueue.Spec{Queue: "trips", Kind: "book_flight",
				After: jobqueue.AllOf(hotel), IfFailed: jobqueue.CancelIfFailed})
			check(err)
			_, err = jobqueue.Enqueue(ctx, tx, jobqueue.Spec{Queue: "trips", Kind: "settle",
				After: jobqueue.AllOf(hotel, flight), IfFailed: jobqueue.RunIfFailed})
			check(err)

			jobqueue.Handle(worker, "settle", func(ctx context.Context, job *jobqueue.Job[Trip]) error {
				outcomes, err := job.Results(ctx) // in the order of After
				if err != nil {
					return err
				}
				if hotel, flight := outcomes[0], outcomes[1]; hotel.Status == "completed" && flight.Status != "completed" {
					return cancelBooking(ctx, hotel.Result)
				}
				return nil
			})

			check(tx.Commit(ctx))
			check(worker.Drain(ctx))
			r.expect(want.statuses, "SELECT array_agg(status ORDER BY id) FROM pgherald.jobs")
			if cancelled != want.cancelled {
				t.Errorf("cancelled %q, want %q", cancelled, want.cancelled)
			}
		})
	}
}

type (
	Order   struct{ ID int }
	Payment struct{ Cents int }
)

type paymentService struct{ calls []string }

func (p *paymentService) Charge(_ context.Context, order Order, _ int64) (string, error) {
	p.calls = append(p.calls, "charge")
	return "c" + strconv.Itoa(order.ID), nil
}

func (p *paymentService) Void(_ context.Context, charge string) error {
	p.calls = append(p.calls, "void "+charge)
	return nil
}

func TestManualWorkflow(t *testing.T) {
	r := newReader(t)
	ctx, pool, worker, payments := t.Context(), r.pool, r.worker("orders", jobqueue.WorkerConfig{}), &paymentService{}
	r.exec("CREATE TABLE shipments (order_id int)")

	jobqueue.Handle(worker, "order", func(ctx context.Context, job *jobqueue.Job[Order]) error {
		var charge string
		err := job.Step(ctx, "charge", &charge, func(ctx context.Context) (err error) {
			charge, err = payments.Charge(ctx, job.Args, job.ID) // the job's id is the idempotency key
			return err
		})
		if err != nil {
			return err
		}
		var payment Payment
		paid, err := job.AwaitSignal(ctx, "paid:"+charge, 24*time.Hour, &payment)
		if err != nil {
			return err // jobqueue.ErrSuspended, until the signal or the timeout
		}
		if !paid {
			return payments.Void(ctx, charge)
		}
		return job.StepTx(ctx, "ship", nil, func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "INSERT INTO shipments (order_id) VALUES ($1)", job.Args.ID)
			return err
		})
	})

	webhook := func(charge string) {
		event := struct {
			Charge  string
			Payment Payment
		}{charge, Payment{100}}
		// In the webhook's HTTP handler:
		_, err := jobqueue.Signal(ctx, pool, "paid:"+event.Charge, event.Payment)
		r.check(err)
	}
	order := func(id int) {
		_, err := jobqueue.Enqueue(ctx, pool, jobqueue.Spec{Queue: "orders", Kind: "order", Args: Order{id}})
		r.check(err)
		jobtest.Drain(t, pool, worker)
	}
	const shipped = "SELECT array_agg(order_id ORDER BY order_id) FROM shipments"

	order(1)
	r.expect("", shipped)
	webhook("c1")
	webhook("c1")
	jobtest.Drain(t, pool, worker)
	r.expect("{1}", shipped)

	webhook("c2") // before the job waits
	order(2)
	r.expect("{1,2}", shipped)

	r.expect("{completed,completed}", "SELECT array_agg(status) FROM pgherald.jobs")
	if got := strings.Join(payments.calls, ", "); got != "charge, charge" {
		t.Errorf("the payment service got: %s", got)
	}
}

func TestManualResultsAndEffects(t *testing.T) {
	type Export struct{}
	type Credit struct{ Account, Cents int }
	r := newReader(t)
	worker := r.worker("q", jobqueue.WorkerConfig{})
	r.exec(`CREATE TABLE accounts AS SELECT 1 AS id, 0 AS balance;
		SELECT pgherald.enqueue('q', 'export'), pgherald.enqueue('q', 'credit', '{"Account": 1, "Cents": 5}')`)

	jobqueue.Handle(worker, "export", func(ctx context.Context, job *jobqueue.Job[Export]) error {
		if err := job.Progress(ctx, map[string]int{"percent": 50}); err != nil {
			return err
		}
		job.Result = map[string]string{"file": "export.csv"}
		return nil
	})
	jobqueue.HandleTx(worker, "credit", func(ctx context.Context, tx pgx.Tx, job *jobqueue.Job[Credit]) error {
		_, err := tx.Exec(ctx, "UPDATE accounts SET balance = balance + $1 WHERE id = $2", job.Args.Cents, job.Args.Account)
		return err // the job is completed in tx
	})

	jobtest.Drain(t, r.pool, worker)
	r.expect(`{"file": "export.csv", "percent": 50}`, "SELECT result || progress FROM pgherald.jobs WHERE kind = 'export'")
	r.expect("5", "SELECT balance FROM accounts")
}

func TestManualMiddlewareAndTestHelpers(t *testing.T) {
	type Welcome struct{ User int }
	r := newReader(t)
	ctx, pool, tx := t.Context(), r.pool, r.pool
	requestID := func(context.Context) string { return "r1" }
	signUp := func(t *testing.T, db jobqueue.DB, user int) {
		_, err := jobqueue.Enqueue(t.Context(), db, jobqueue.Spec{Queue: "mail", Kind: "welcome", Args: Welcome{user}})
		r.check(err)
	}
	sendWelcome := func(_ context.Context, job *jobqueue.Job[Welcome]) error {
		job.Result = []any{job.Args.User, job.Meta["request"]}
		return nil
	}
	var config jobqueue.WorkerConfig

	enqueuer := jobqueue.Enqueuer{Middleware: []jobqueue.EnqueueMiddleware{
		func(ctx context.Context, jobs []jobqueue.Spec, next jobqueue.EnqueueFunc) ([]int64, error) {
			for _, job := range jobs {
				job.Meta["request"] = requestID(ctx)
			}
			return next(ctx, jobs)
		}}}
	id, err := enqueuer.Enqueue(ctx, tx, jobqueue.Spec{Queue: "mail", Kind: "welcome"})
	r.check(err)

	config.Middleware = []jobqueue.Middleware{
		func(ctx context.Context, job *jobqueue.Job[json.RawMessage], next func(context.Context) error) error {
			err := next(ctx)
			slog.Info("attempt", "request", job.Meta["request"], "last", job.AttemptsLeft == 0, "error", err)
			return err
		}}
	worker := r.worker("mail", config)
	jobqueue.Handle(worker, "welcome", sendWelcome)

	signUp(t, pool, 7)
	job := jobtest.RequireEnqueued(t, pool, jobqueue.Filter{Kind: "welcome", Args: Welcome{User: 7}})

	jobtest.Drain(t, pool, worker) // runs every job that is ready, and fails the test if an attempt fails

	result, err := jobtest.Run(t, sendWelcome, Welcome{User: 7}) // one handler, without a database
	r.check(err)

	if got, _ := result.([]any); len(got) != 2 || got[0] != 7 {
		t.Errorf("got the result %v", result)
	}
	for id, want := range map[int64]string{id: `[0, "r1"]`, job.ID: "[7, null]"} {
		r.expect(want, "SELECT result FROM pgherald.jobs WHERE id = "+strconv.FormatInt(id, 10))
	}
}
