"""A job from its claim until its outcome is stored."""

import asyncio
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, TypeVar

import psycopg

from ._connection import Backoff, log
from ._database import Exchange, ask_as_worker, refuses_data
from ._errors import GiveUp, Release, Suspended
from ._job import BAD_RESULT, BaseJob
from ._json import decode
from ._pools import Pools

T = TypeVar("T")
AnyJob = TypeVar("AnyJob", bound=BaseJob)


class Claimed(NamedTuple):
    """A row of CLAIM. JSON is decoded later, so that what Python cannot decode fails only its own job."""

    id: int
    attempt: int
    kind: str
    key: str | None
    priority: int
    max_attempts: int
    tenant: str | None
    attempts_left: int
    args: str
    meta: str | None
    created_microseconds: int  # psycopg cannot read a time in every DateStyle


CLAIM = """SELECT id, attempt, kind, key, priority, max_attempts, tenant, attempts_left, args::text, meta::text,
    (extract(epoch FROM created_at) * 1000000)::bigint FROM pgherald.claim_jobs(%s, %s, %s, %s)"""
SHUTDOWN = "the worker is shutting down"
# A job that was cancelled as it ran holds its key, and its place under max_running, until this is called.
_LET_GO = "SELECT pgherald._end_attempts(%s::bigint[], %s::int[], '{release}', '{NULL}', '{0}')"
_LOCKED = "55P03"
# A transaction that has saved a step locks the job, and would never end if its handler waited for that lock.
_OWN_LOCK_SECONDS = 5
_OWN_LOCK = "the job is locked: end the transaction that saved a step before the job's next step or wait"
# Another try would end the same way: bad data, no right, a limit, or one of the schema's own.
_LASTING = ("22", "42", "54", "PH")
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class Attempt:
    """It has a thread, which runs a plain handler, or does the blocking work of an async one. Times are monotonic."""

    def __init__(self, queue: str, row: Claimed, sent: float, pools: Pools, ended: threading.Event) -> None:
        self.queue, self.row, self.pools = queue, row, pools
        self.started, self.renewed = time.monotonic(), sent
        self.cancelled = threading.Event()
        #: completing: a transaction of the handler's has completed the job, and may have committed.
        #: ended: that is known to have committed, or the job is suspended.
        self.state: Literal["running", "completing", "ended"] = "running"
        self.transactional = False
        self._ended = ended
        self._interruption = ""
        self._task: asyncio.Task[Any] | None = None
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._steps: dict[str, str | None] | None = None
        self._steps_in_doubt: set[str] = set()  # saved in a transaction, which may have rolled back

    def __str__(self) -> str:
        return f"job {self.row.id} ({self.queue}, {self.row.kind}), attempt {self.row.attempt}"

    def job(self, kind: type[AnyJob]) -> AnyJob:
        fields = self.row._asdict()
        fields["created_at"] = _EPOCH + timedelta(microseconds=fields.pop("created_microseconds"))
        fields["args"] = decode("the arguments", self.row.args)
        fields["meta"] = decode("meta", self.row.meta) or {}
        return kind(**fields, queue=self.queue, cancelled=self.cancelled, _store=self)

    def interrupt(self, reason: str) -> None:
        if self.cancelled.is_set():
            return
        self._interruption = reason
        self.cancelled.set()
        if task := self._task:
            with suppress(RuntimeError):  # the loop is closed
                task.get_loop().call_soon_threadsafe(task.cancel, reason)

    def lose(self) -> None:
        """Tell the handler, unless it is what ended the lease."""
        if self.state == "running":
            self.interrupt("the attempt no longer holds the job")

    def run(self, handler: Callable[[], str | None]) -> None:
        """Call the handler, which returns the job's result, and store the outcome."""
        failure = None
        try:
            verdict, argument = "complete", handler()
            if self.state == "completing":  # this is stored only if the attempt still holds the job
                verdict, argument = "fail", "the handler completed the job in a transaction that did not commit"
        except BaseException as error:  # sys.exit in a handler ends only its attempt
            verdict, argument = self._judge(error)
            failure = None if isinstance(error, Suspended | Release) else _describe(error)
        if self.state != "ended" and self._store(verdict, argument):
            return
        if self.state == "running":
            log.warning("%s was cancelled, or lost its lease: outcome discarded", self)
        elif failure:
            log.warning("%s had ended when its handler failed: %s", self, failure)

    def on_loop(self, loop: asyncio.AbstractEventLoop, handler: Callable[[], Awaitable[T]]) -> T:
        """Run the handler as a task, and meanwhile the calls that it passes to off_loop."""
        outcome: Future[T] = Future()

        async def call() -> None:
            try:
                self._task = asyncio.current_task()
                if self.cancelled.is_set():
                    raise asyncio.CancelledError(self._interruption)
                outcome.set_result(await handler())
            except BaseException as error:  # SystemExit would end the loop
                outcome.set_exception(error)
            finally:
                self._task = None
                self._calls.put(None)

        asyncio.run_coroutine_threadsafe(call(), loop)
        for blocking in iter(self._calls.get, None):
            blocking()
        return outcome.result()

    async def off_loop(self, call: Callable[[], T]) -> T:
        if not self._task:
            raise RuntimeError(f"the handler of {self} has returned")
        answer: Future[T] = Future()
        self._calls.put(lambda: settle(answer, call))
        return await asyncio.wrap_future(answer)

    def _judge(self, error: BaseException) -> tuple[str, str | None]:
        if isinstance(error, Release):
            return "release", f"{error.delay:f} s"
        if isinstance(error, GiveUp):
            return "give_up", _describe(error)
        return ("release", "0") if self._interruption == SHUTDOWN else ("fail", _describe(error))

    def _store(self, verdict: str, argument: str | None, may_refuse: bool = True) -> bool:
        """Return False if the attempt no longer held its job. So storing an outcome twice is harmless."""
        backoff, failure = Backoff(), verdict in ("fail", "give_up")
        while not self._ended.is_set():
            try:
                self.pools.query(f"SELECT pgherald.{verdict}(%s, %s, %s)", [self.row.id, self.row.attempt, argument])
                if failure:
                    log.warning("%s failed: %s", self, argument)
                break
            except psycopg.Error as error:
                if error.sqlstate == "PH001":
                    self._let_go()
                    return False
                if may_refuse and refuses_data(error):
                    what = BAD_RESULT if verdict == "complete" else f"the outcome {verdict} cannot be stored"
                    text = str(argument) if failure else f"{what}: {error.diag.message_primary}"
                    verdict = "give_up" if verdict in ("complete", "give_up") else "fail"
                    return self._store(verdict, text.encode("ascii", "backslashreplace").decode(), may_refuse=False)
                if error.sqlstate != _LOCKED:
                    log.warning("will try again to store the outcome of %s: %s", self, error)
                self._ended.wait(backoff.next())
        return True

    def _let_go(self) -> None:
        if self.state == "running":
            with suppress(psycopg.Error):  # the lease's end does the same
                self.pools.query(_LET_GO, [[self.row.id], [self.row.attempt]])

    def _ask(self, text: str, values: Sequence[Any]) -> list[Any]:
        """Outlast an outage, for as long as the handler may go on."""
        backoff, began = Backoff(), time.monotonic()
        while True:
            try:
                return self.pools.query(text, values)
            except psycopg.Error as error:
                if self.cancelled.is_set() or (error.sqlstate or "").startswith(_LASTING):
                    raise
                if error.sqlstate != _LOCKED:
                    log.warning("%s will try again to reach the database: %s", self, error)
                elif self._steps_in_doubt and time.monotonic() - began > _OWN_LOCK_SECONDS:
                    raise RuntimeError(_OWN_LOCK) from error
                self.cancelled.wait(backoff.next())

    def progress(self, value: str | None) -> None:
        try:
            self.pools.query("SELECT pgherald.progress(%s, %s, %s)", [self.row.id, self.row.attempt, value])
        except psycopg.Error as error:
            if (error.sqlstate or "").startswith(("22", "PH")):
                raise
            log.warning("could not store the progress of job %s: %s", self.row.id, error)

    def complete_in_tx(self, result: str | None) -> Exchange[None]:
        text = "SELECT pgherald.complete($1::text::bigint, $2::text::int, $3::text::jsonb)::text"
        with _giving_up_at_bad_data(BAD_RESULT):
            yield from ask_as_worker(text, str(self.row.id), str(self.row.attempt), result)
        self.state = "completing"

    def find_step(self, name: str) -> str | None:
        if self.state == "ended":
            raise Suspended(f"the job waits, so the step {name} must not run yet")
        return self._saved_steps().get(name)

    def _saved_steps(self) -> dict[str, str | None]:
        if self._steps is None:
            text = "SELECT name, coalesce(value::text, 'null') FROM pgherald.steps(%s)"
            self._steps = {} if self.row.attempt == 1 else dict(self._ask(text, [self.row.id]))
        return self._steps

    def find_step_in_tx(self, name: str) -> Exchange[str | None]:
        if name not in self._steps_in_doubt:
            return None
        text = "SELECT (SELECT value::text FROM pgherald.steps($1::text::bigint) WHERE name = $2::text)"
        return (yield from ask_as_worker(text, str(self.row.id), name))

    def save_step(self, name: str, value: str) -> str | None:
        with _giving_up_at_bad_data(f"the value of the step {name} cannot be stored"):
            [(saved,)] = self._ask(
                "SELECT pgherald.save_step(%s, %s, %s, %s)::text", [self.row.id, self.row.attempt, name, value]
            )
        self._saved_steps()[name] = saved
        return self._saved_steps()[name]

    def save_step_in_tx(self, name: str, value: str) -> Exchange[str | None]:
        text = "SELECT pgherald.save_step($1::text::bigint, $2::text::int, $3::text, $4::text::jsonb)::text"
        self._steps_in_doubt.add(name)
        with _giving_up_at_bad_data(f"the value of the step {name} cannot be stored"):
            return (yield from ask_as_worker(text, str(self.row.id), str(self.row.attempt), name, value))

    def sleep(self, name: str, seconds: float) -> bool:
        text = "SELECT pgherald.sleep(%s, %s, %s, %s)"
        [(state,)] = self._ask(text, [self.row.id, self.row.attempt, name, f"{seconds:f} s"])
        if state == "suspended":
            self.state = "ended"
        return self.state != "ended"

    def await_signal(self, name: str, timeout: float | None) -> tuple[str, str | None]:
        text = "SELECT state, payload::text FROM pgherald.await_signal(%s, %s, %s, %s)"
        interval = None if timeout is None else f"{timeout:f} s"
        [(state, payload)] = self._ask(text, [self.row.id, self.row.attempt, name, interval])
        if state == "suspended":
            self.state = "ended"
        return state, payload

    def results(self) -> list[tuple[int, str, str | None]]:
        return self._ask("SELECT id, status::text, result::text FROM pgherald.results_of(%s)", [self.row.id])


def settle(answer: Future[T], call: Callable[[], T]) -> None:
    """Give a future the outcome of a call, unless it was cancelled before."""
    if not answer.set_running_or_notify_cancel():
        return
    try:
        answer.set_result(call())
    except BaseException as error:
        answer.set_exception(error)


@contextmanager
def _giving_up_at_bad_data(complaint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if refuses_data(error):
            raise GiveUp(f"{complaint}: {error}") from error
        raise


def _describe(error: BaseException) -> str:
    """Put the cause first, since Postgres keeps only the start, and leave out what it cannot store."""
    text = "".join([*traceback.format_exception_only(error), "\n", *traceback.format_exception(error)])
    return text[:8192].replace("\0", "\ufffd").encode(errors="replace").decode()
