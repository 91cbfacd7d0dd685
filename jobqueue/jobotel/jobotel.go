// Package jobotel traces jobs with OpenTelemetry, on the global tracer provider and propagator.
//
//	jobs := jobqueue.Enqueuer{Middleware: []jobqueue.EnqueueMiddleware{jobotel.Enqueue}}
//	config := jobqueue.WorkerConfig{Queues: queues, Middleware: []jobqueue.Middleware{jobotel.Handle}}
//
// A job carries its enqueuer's context in Meta, as it does from Node and Python. Its first attempt continues
// that trace. Later ones, which may be days later, start their own and link to it.
//
// OpenTelemetry's default propagator carries nothing, so call otel.SetTextMapPropagator(propagation.TraceContext{}).
package jobotel

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strconv"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgherald/pgherald/jobqueue"
)

const system = "pgherald"

// Enqueue is a [jobqueue.EnqueueMiddleware] that makes a span, and puts its context into the jobs.
func Enqueue(ctx context.Context, jobs []jobqueue.Spec, next jobqueue.EnqueueFunc) ([]int64, error) {
	ctx, span := otel.Tracer(system).Start(ctx, "send", trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(
		attribute.String("messaging.system", system),
		attribute.String("messaging.operation.type", "send"),
		attribute.Int("messaging.batch.message_count", len(jobs))))
	defer span.End()
	if len(jobs) > 0 && !slices.ContainsFunc(jobs, func(job jobqueue.Spec) bool { return job.Queue != jobs[0].Queue }) {
		span.SetName("send " + jobs[0].Queue)
		span.SetAttributes(attribute.String("messaging.destination.name", jobs[0].Queue))
	}
	carrier := propagation.MapCarrier{}
	otel.GetTextMapPropagator().Inject(ctx, carrier)
	for _, job := range jobs {
		for name, value := range carrier {
			if _, given := job.Meta[name]; !given {
				job.Meta[name] = value
			}
		}
	}
	ids, err := next(ctx, jobs)
	record(span, err)
	return ids, err
}

// Handle is a [jobqueue.Middleware] that makes a span for each attempt.
func Handle(ctx context.Context, job *jobqueue.Job[json.RawMessage], next func(context.Context) error) error {
	carrier := propagation.MapCarrier{}
	for name, value := range job.Meta {
		if text, ok := value.(string); ok {
			carrier[name] = text
		}
	}
	// A span around the worker's whole life is no job's parent.
	ctx = otel.GetTextMapPropagator().Extract(trace.ContextWithSpanContext(ctx, trace.SpanContext{}), carrier)
	options := []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(
		attribute.String("messaging.system", system),
		attribute.String("messaging.operation.type", "process"),
		attribute.String("messaging.destination.name", job.Queue),
		attribute.String("messaging.message.id", strconv.FormatInt(job.ID, 10)),
		attribute.String("pgherald.kind", job.Kind),
		attribute.Int("pgherald.attempt", job.Attempt))}
	if job.Attempt > 1 {
		options = append(options, trace.WithNewRoot(), trace.WithLinks(trace.LinkFromContext(ctx)))
	}
	ctx, span := otel.Tracer(system).Start(ctx, "process "+job.Queue, options...)
	defer span.End()
	err := next(ctx)
	if !errors.Is(err, jobqueue.ErrSuspended) && !errors.Is(err, jobqueue.ErrReleased) {
		record(span, err)
	}
	return err
}

func record(span trace.Span, err error) {
	if err != nil {
		span.RecordError(err)
		span.SetStatus(codes.Error, err.Error())
	}
}
