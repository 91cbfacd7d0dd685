"""Tracing with OpenTelemetry. Only this module needs the package opentelemetry-api."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from ._errors import Release, Suspended
from ._job import BaseJob
from ._send import JobSpec, Middleware

__all__ = ["Tracing"]


class Tracing(Middleware):
    """Middleware for a Client and a Worker, on the global tracer provider and propagator.

    A job carries its enqueuer's context in meta. Its first attempt continues that trace; later ones, which may be
    days later, start their own and link to it.
    """

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("pgherald")

    @contextmanager
    def enqueue(self, jobs: list[JobSpec]) -> Iterator[None]:
        name = "send"
        attributes: dict[str, str | int] = {
            "messaging.system": "pgherald",
            "messaging.operation.type": "send",
            "messaging.batch.message_count": len(jobs),
        }
        if len({job["queue"] for job in jobs}) == 1:
            name = f"send {jobs[0]['queue']}"
            attributes["messaging.destination.name"] = jobs[0]["queue"]
        with _within(
            self._tracer.start_span(name, kind=SpanKind.PRODUCER, attributes=attributes), context.get_current()
        ):
            carrier: dict[str, str] = {}
            propagate.inject(carrier)
            for job in jobs:
                job["meta"] = {**carrier, **(job.get("meta") or {})}
            yield

    @contextmanager
    def handle(self, job: BaseJob) -> Iterator[None]:
        carrier = {name: value for name, value in job.meta.items() if isinstance(value, str)}
        enqueuer = propagate.extract(carrier, context.Context())
        sent = trace.get_current_span(enqueuer).get_span_context()
        attributes: dict[str, str | int] = {
            "messaging.system": "pgherald",
            "messaging.operation.type": "process",
            "messaging.destination.name": job.queue,
            "messaging.message.id": str(job.id),
            "pgherald.kind": job.kind,
            "pgherald.attempt": job.attempt,
        }
        parent = enqueuer if job.attempt == 1 else context.Context()
        links = [Link(sent)] if job.attempt > 1 and sent.is_valid else []
        with _within(
            self._tracer.start_span(f"process {job.queue}", parent, SpanKind.CONSUMER, attributes, links), enqueuer
        ):
            yield


@contextmanager
def _within(span: Span, surrounding: context.Context) -> Iterator[None]:
    token = context.attach(trace.set_span_in_context(span, surrounding))
    try:
        yield
    except (Release, Suspended):
        raise
    except BaseException as error:
        span.record_exception(error)
        span.set_status(StatusCode.ERROR, f"{type(error).__name__}: {error}")
        raise
    finally:
        context.detach(token)
        span.end()
