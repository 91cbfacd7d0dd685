package jobotel_test

import (
	"context"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/sqltest"
	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/jobotel"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestTheFirstAttemptContinuesTheTraceAndLaterOnesLinkToIt(t *testing.T) {
	recorder := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(sdk.NewTracerProvider(sdk.WithSpanProcessor(recorder)))
	otel.SetTextMapPropagator(propagation.TraceContext{})
	server := pgtest.Shared(t)
	pool, err := pgxpool.New(t.Context(), server.DSN(pgtest.Database(t, server)))
	db := sqltest.Session{T: t, DB: pool}
	db.OK(err)
	defer pool.Close()
	db.Exec(jobqueue.MigrationSQL())
	db.Exec("SELECT pgherald.configure('retry_base', '0')")

	jobs := jobqueue.Enqueuer{Middleware: []jobqueue.EnqueueMiddleware{jobotel.Enqueue}}
	_, err = jobs.Enqueue(t.Context(), pool, jobqueue.Spec{Queue: "q", Kind: "k", Meta: jobqueue.Meta{"n": 1}})
	db.OK(err)
	config := jobqueue.WorkerConfig{Queues: map[string]int{"q": 1}, Middleware: []jobqueue.Middleware{jobotel.Handle}}
	worker, err := jobqueue.NewWorker(pool, config)
	db.OK(err)
	var inside []trace.SpanContext
	jobqueue.Handle(worker, "k", func(ctx context.Context, job *jobqueue.Job[any]) error {
		inside = append(inside, trace.SpanContextFromContext(ctx))
		return []error{errors.New("broken"), jobqueue.Release(0), nil}[job.Attempt-1]
	})
	db.OK(worker.Drain(t.Context()))

	spans := recorder.Ended()
	if len(spans) != 4 || spans[0].Name() != "send q" {
		t.Fatalf("got %v", spans)
	}
	sent := spans[0].SpanContext().WithRemote(true)
	for i, span := range spans[1:] {
		continues := span.Parent().Equal(sent) && len(span.Links()) == 0
		links := span.SpanContext().TraceID() != sent.TraceID() && len(span.Links()) == 1 && span.Links()[0].SpanContext.Equal(sent)
		failed := span.Status().Code == codes.Error
		if isFirst := i == 0; continues != isFirst || links == isFirst || failed != isFirst || !span.SpanContext().Equal(inside[i]) {
			t.Errorf("attempt %d: continues %v, links %v, failed %v", i+1, continues, links, failed)
		}
	}
	db.Expect("(1,t)", "SELECT (meta->'n', meta ? 'traceparent') FROM pgherald.jobs")
}
