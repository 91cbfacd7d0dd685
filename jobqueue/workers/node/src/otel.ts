// Tracing with OpenTelemetry. Only this module needs the package @opentelemetry/api.
import { context, propagation, ROOT_CONTEXT, type Span, SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";
import { Release, Suspended } from "./job.js";
import type { Middleware } from "./middleware.js";

/**
 * Middleware for a Client and a Worker, on the global tracer provider and propagator. A job carries its enqueuer's context
 * in meta. Its first attempt continues that trace; later ones, which may be days later, start their own and link to it.
 */
export function tracing(): Middleware {
  const tracer = trace.getTracer("pgherald");
  return {
    enqueue(jobs, next) {
      const queues = new Set(jobs.map((job) => job.queue));
      const queue = queues.size === 1 ? jobs[0]?.queue : undefined;
      const attributes = {
        "messaging.system": "pgherald",
        "messaging.operation.type": "send",
        "messaging.destination.name": queue,
        "messaging.batch.message_count": jobs.length,
      };
      return tracer.startActiveSpan(
        queue ? `send ${queue}` : "send",
        { kind: SpanKind.PRODUCER, attributes },
        (span) => {
          const carrier = {};
          propagation.inject(context.active(), carrier);
          for (const job of jobs) job.meta = { ...carrier, ...job.meta };
          return endAfter(span, next);
        },
      );
    },

    handle(job, next) {
      const carrier = Object.fromEntries(Object.entries(job.meta).filter(([, value]) => typeof value === "string"));
      const enqueuer = propagation.extract(ROOT_CONTEXT, carrier);
      const sent = trace.getSpanContext(enqueuer);
      const root = job.attempt > 1;
      const attributes = {
        "messaging.system": "pgherald",
        "messaging.operation.type": "process",
        "messaging.destination.name": job.queue,
        "messaging.message.id": job.id,
        "pgherald.kind": job.kind,
        "pgherald.attempt": job.attempt,
      };
      const options = { kind: SpanKind.CONSUMER, attributes, root, links: root && sent ? [{ context: sent }] : [] };
      return tracer.startActiveSpan(`process ${job.queue}`, options, enqueuer, (span) => endAfter(span, next));
    },
  };
}

async function endAfter(span: Span, next: () => Promise<void>): Promise<void> {
  try {
    await next();
  } catch (error) {
    if (!(error instanceof Suspended || error instanceof Release)) {
      span.recordException(error instanceof Error ? error : String(error));
      span.setStatus({ code: SpanStatusCode.ERROR, message: String(error) });
    }
    throw error;
  } finally {
    span.end();
  }
}
