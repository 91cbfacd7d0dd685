"""What runs in the caller's transaction."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any, Literal, TypedDict

from typing_extensions import Required, Unpack

from ._database import AsyncDatabase, Database, Exchange, ask, run, run_async
from ._job import BaseJob
from ._json import to_json


class JobOptions(TypedDict, total=False):
    """The further arguments of the SQL function pgherald.enqueue."""

    key: str | None
    priority: int
    run_at: datetime | None
    max_attempts: int
    dedupe_key: str | None
    unique_key: str | None
    on_duplicate: Literal["keep", "replace", "debounce"]
    after: Sequence[int]
    if_failed: Literal["wait", "cancel", "run"]
    tenant: str | None
    meta: Mapping[str, Any] | None


class JobSpec(JobOptions, total=False):
    """All the arguments of the SQL function pgherald.enqueue."""

    queue: Required[str]
    kind: Required[str]
    args: Any


class Middleware:
    """Code around enqueueing, for a Client, and around handlers, for a Worker. Override either method.

    Both are context managers, so one middleware serves plain and async code. They run in its thread or task.
    """

    @contextmanager
    def enqueue(self, jobs: list[JobSpec]) -> Iterator[None]:
        """Change the jobs if need be, then yield, which adds them."""
        yield

    @contextmanager
    def handle(self, job: BaseJob) -> Iterator[None]:
        """Yield, which runs the handler with its transaction if it has one, and raises what the handler raises."""
        yield


class Client:
    """Enqueues through middleware, of which the first is the outermost."""

    def __init__(self, *, middleware: Iterable[Middleware] = ()) -> None:
        self._middleware = list(middleware)

    def enqueue(self, db: Database, queue: str, kind: str, args: Any = None, **options: Unpack[JobOptions]) -> int:
        """Add a job and return its id. The job exists only if db's transaction commits."""
        return self.enqueue_many(db, [{"queue": queue, "kind": kind, "args": args, **options}])[0]

    async def enqueue_async(
        self, db: AsyncDatabase, queue: str, kind: str, args: Any = None, **options: Unpack[JobOptions]
    ) -> int:
        """Do as enqueue does, under asyncio."""
        return (await self.enqueue_many_async(db, [{"queue": queue, "kind": kind, "args": args, **options}]))[0]

    def enqueue_many(self, db: Database, jobs: Iterable[JobSpec]) -> list[int]:
        """Add all the jobs or none, and return their ids in order."""
        return run(db, self._add(jobs))

    async def enqueue_many_async(self, db: AsyncDatabase, jobs: Iterable[JobSpec]) -> list[int]:
        """Do as enqueue_many does, under asyncio."""
        return await run_async(db, self._add(jobs))

    def _add(self, jobs: Iterable[JobSpec]) -> Exchange[list[int]]:
        copies = [job.copy() for job in jobs]  # for middleware to change
        with ExitStack() as layers:
            for layer in self._middleware:
                layers.enter_context(layer.enqueue(copies))
            text = "SELECT array_to_string(ARRAY(SELECT pgherald.enqueue_many($1::text::jsonb)), ' ')"
            ids = yield from ask(text, to_json([_fields_of(job) for job in copies]))
            return [int(job_id) for job_id in (ids or "").split()]
        raise RuntimeError("a middleware hid the error that kept the jobs from being enqueued")


def _fields_of(job: JobSpec) -> dict[str, Any]:
    fields: dict[str, Any] = dict(job)
    if job.get("args") is None:
        fields["args"] = {}
    if run_at := job.get("run_at"):
        if run_at.utcoffset() is None:
            raise ValueError("run_at must have a time zone")
        fields["run_at"] = run_at.isoformat()
    return fields


_plain = Client()
enqueue = _plain.enqueue
enqueue_async = _plain.enqueue_async
enqueue_many = _plain.enqueue_many
enqueue_many_async = _plain.enqueue_many_async

_SIGNAL = "SELECT pgherald.signal($1::text, $2::text::jsonb)::text"
_NOTIFY = "SELECT pgherald.notify($1::text, $2::text)::text"
_PUBLISH = "SELECT pgherald.publish($1::text, $2::text)::text"


def signal(db: Database, name: str, payload: Any = None) -> bool:
    """Wake the jobs that await this name, now or later. The first signal of a name wins: any other returns False."""
    return run(db, ask(_SIGNAL, name, to_json(payload))) == "true"


async def signal_async(db: AsyncDatabase, name: str, payload: Any = None) -> bool:
    """Do as signal does, under asyncio."""
    return await run_async(db, ask(_SIGNAL, name, to_json(payload))) == "true"


def notify(db: Database, channel: str, payload: str = "") -> None:
    """Do as pg_notify does, without the commit lock. The payload has at most 7,999 bytes, and is not kept."""
    run(db, ask(_NOTIFY, channel, payload))


async def notify_async(db: AsyncDatabase, channel: str, payload: str = "") -> None:
    """Do as notify does, under asyncio."""
    await run_async(db, ask(_NOTIFY, channel, payload))


def publish(db: Database, channel: str, payload: str) -> None:
    """Send a message of at most 1 MiB, which is numbered and kept once db's transaction has committed."""
    run(db, ask(_PUBLISH, channel, payload))


async def publish_async(db: AsyncDatabase, channel: str, payload: str) -> None:
    """Do as publish does, under asyncio."""
    await run_async(db, ask(_PUBLISH, channel, payload))
