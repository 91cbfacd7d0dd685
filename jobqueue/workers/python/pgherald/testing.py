"""Helpers for the tests of code that enqueues or handles jobs. They raise AssertionError, so they suit any runner."""

import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, TypedDict, TypeVar

from typing_extensions import Unpack

from . import _database
from ._database import AsyncDatabase, Database, Exchange, ask
from ._job import BAD_RESULT, AsyncJob, BaseJob, Job, Predecessor
from ._json import decode, encode, to_json
from ._worker import Worker

__all__ = [
    "Filter",
    "RunOptions",
    "drain",
    "drain_async",
    "require_enqueued",
    "require_enqueued_async",
    "require_not_enqueued",
    "require_not_enqueued_async",
    "run",
    "run_async",
]

T = TypeVar("T")
AnyJob = TypeVar("AnyJob", bound=BaseJob)


class Filter(TypedDict, total=False):
    """A job matches if it has all that is given. Its arguments must contain args, as with jsonb's @>."""

    queue: str
    kind: str
    key: str
    tenant: str
    status: str
    args: Any


class RunOptions(TypedDict, total=False):
    attempt: int
    attempts_left: int
    key: str
    tenant: str
    meta: dict[str, Any]
    steps: Mapping[str, Any]  # those that earlier attempts have saved
    signals: Mapping[str, Any]  # the payloads of those that have come; any other times out
    results: Sequence[Predecessor]


def require_enqueued(db: Database, **wanted: Unpack[Filter]) -> dict[str, Any]:
    """Return the row in pgherald.jobs of the one job that matches. A transaction also sees its uncommitted jobs."""
    return _database.run(db, _require_one(wanted))


async def require_enqueued_async(db: AsyncDatabase, **wanted: Unpack[Filter]) -> dict[str, Any]:
    return await _database.run_async(db, _require_one(wanted))


def require_not_enqueued(db: Database, **unwanted: Unpack[Filter]) -> None:
    _database.run(db, _require_none(unwanted))


async def require_not_enqueued_async(db: AsyncDatabase, **unwanted: Unpack[Filter]) -> None:
    await _database.run_async(db, _require_none(unwanted))


def drain(db: Database, worker: Worker) -> None:
    """Call worker.drain, and fail if an attempt did meanwhile. A test that expects that calls the method itself."""
    known = _database.run(db, _failures())
    worker.drain()
    _require_no_failure(_database.run(db, _failures()) - known)


async def drain_async(db: AsyncDatabase, worker: Worker) -> None:
    known = await _database.run_async(db, _failures())
    await worker.drain_async()
    _require_no_failure(await _database.run_async(db, _failures()) - known)


def run(handler: Callable[[Job], Any], args: Any = None, **options: Unpack[RunOptions]) -> Any:
    """Call a handler without a database, and return its result. Values pass through JSON, and nothing waits."""
    memory = _Memory(options)
    return memory.result(handler(memory.job(Job, args)))


async def run_async(
    handler: Callable[[AsyncJob], Awaitable[Any]], args: Any = None, **options: Unpack[RunOptions]
) -> Any:
    memory = _Memory(options)
    return memory.result(await handler(memory.job(AsyncJob, args)))


def _list(wanted: Filter) -> Exchange[list[dict[str, Any]]]:
    text = """SELECT jsonb_agg(j)::text
        FROM (SELECT * FROM pgherald.jobs j WHERE to_jsonb(j) @> $1::text::jsonb ORDER BY id DESC LIMIT 10) j"""
    return decode("the jobs", (yield from ask(text, to_json(wanted)))) or []


def _require_one(wanted: Filter) -> Exchange[dict[str, Any]]:
    jobs = yield from _list(wanted)
    if len(jobs) > 1:
        raise AssertionError(f"more than one job matches {wanted}:{_describe(jobs)}")
    if not jobs:
        latest = yield from _list({})
        raise AssertionError(f"no job matches {wanted}; the latest jobs are:{_describe(latest)}")
    return jobs[0]


def _require_none(unwanted: Filter) -> Exchange[None]:
    jobs = yield from _list(unwanted)
    if jobs:
        raise AssertionError(f"jobs match {unwanted}:{_describe(jobs)}")


def _describe(jobs: list[dict[str, Any]]) -> str:
    return "".join(f"\n  job {j['id']}, {j['status']}: {j['kind']} in {j['queue']}, {j['args']!r:.200}" for j in jobs)


def _failures() -> Exchange[set[str]]:
    text = """SELECT jsonb_agg(concat('job ', id, ' (', kind, '), attempt ', e->>'attempt', ': ', e->>'error'))::text
        FROM pgherald.jobs, jsonb_array_elements(errors) e WHERE status <> 'cancelled'"""
    return set(decode("the errors", (yield from ask(text))) or [])


def _require_no_failure(failures: set[str]) -> None:
    if failures:
        raise AssertionError("\n".join(["attempts failed:", *sorted(failures)]))


class _Memory:
    """The Store of a job without a database. Its exchanges ask nothing, so any object will do for a transaction."""

    transactional = False

    def __init__(self, options: RunOptions) -> None:
        self._fields: dict[str, Any] = dict(options)
        self._steps = {name: to_json(value) or "null" for name, value in self._fields.pop("steps", {}).items()}
        self._signals = self._fields.pop("signals", {})
        self._results = self._fields.pop("results", [])
        self._completed_with: list[str | None] = []

    def job(self, kind: type[AnyJob], args: Any) -> AnyJob:
        fields: dict[str, Any] = {"id": 1, "attempt": 1, "max_attempts": 10, "attempts_left": 9, "priority": 0}
        fields |= {"queue": "test", "kind": "test", "key": None, "tenant": None, "meta": {}, **self._fields}
        args = decode("the arguments", to_json(args) or "{}")
        return kind(
            **fields, args=args, created_at=datetime.now(timezone.utc), cancelled=threading.Event(), _store=self
        )

    def result(self, returned: Any) -> Any:
        return decode("the result", self._completed_with[-1] if self._completed_with else encode(BAD_RESULT, returned))

    def progress(self, value: str | None) -> None:
        pass

    def complete_in_tx(self, result: str | None) -> Exchange[None]:
        yield from ()
        self._completed_with.append(result)

    def find_step(self, name: str) -> str | None:
        return self._steps.get(name)

    def find_step_in_tx(self, name: str) -> Exchange[str | None]:
        yield from ()
        return self.find_step(name)

    def save_step(self, name: str, value: str) -> str | None:
        return self._steps.setdefault(name, value)

    def save_step_in_tx(self, name: str, value: str) -> Exchange[str | None]:
        yield from ()
        return self.save_step(name, value)

    def sleep(self, name: str, seconds: float) -> bool:
        return True

    def await_signal(self, name: str, timeout: float | None) -> tuple[str, str | None]:
        return ("signalled", to_json(self._signals[name])) if name in self._signals else ("timed_out", None)

    def results(self) -> list[tuple[int, str, str | None]]:
        return [(job_id, status, to_json(result)) for job_id, status, result in self._results]

    async def off_loop(self, call: Callable[[], T]) -> T:
        return call()
