"""The worker. The thread that calls run claims, another extends the leases, and each attempt has its own."""

import inspect
import json
import os
import re
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus

from ._connection import Backoff, Connection, Listener, connect, log, set_read_committed
from ._job import GiveUp, Job, Release

Handler = TypeVar("Handler", bound=Callable[[Job], Any])
TxHandler = TypeVar("TxHandler", bound=Callable[[Job, Connection], Any])
# A call of the SQL function that ends an attempt, with its third argument.
Outcome = tuple[str, str | None]

# The arguments come as text, so that those which Python cannot decode fail only their own job.
_CLAIM = """SELECT args::text, id, attempt, kind, key, priority, max_attempts, created_at
    FROM pgherald.claim(%s, %s, %s, %s)"""
# A job that was cancelled as it ran holds its key, and its place under max_running, until this is called.
_LET_GO = "SELECT pgherald._end_attempts(%s::bigint[], %s::int[], '{release}', '{NULL}', '{0}')"
_EXTEND = "SELECT id, attempt FROM pgherald._extend_many(%s::bigint[], %s::int[], %s)"
_BAD_RESULT = "the handler succeeded, but its result cannot be stored"
_LAST_WORDS = 5  # seconds for cancelled handlers to return, and for their outcomes to be stored


@dataclass(eq=False)
class _Attempt:
    """A job from its claim until its outcome is stored. Times are those of time.monotonic."""

    job: Job  # without its arguments, until its own thread has decoded them
    args: str
    started: float
    renewed: float
    completing: bool = False  # its own transaction is ending the lease, which is then no loss
    shut_down: bool = False

    def lose(self) -> None:
        if not self.completing:
            self.job.cancelled.set()


class Worker:
    """Runs the jobs of some queues. Register handlers with handle or handle_tx, then call run.

    queues: for each queue to work on, how many of its jobs may run at once.
    lease: seconds that the jobs of a dead worker wait for another. A live worker extends it by itself.
    timeout: seconds until Job.cancelled is set. If the handler ignores that, its lease is left to expire.
    shutdown_timeout: seconds that handlers may go on after stop. Then Job.cancelled is set, and jobs
        that raise are released.
    name: shown in pgherald.jobs; by default the host's name and the process id.
    """

    def __init__(
        self,
        conninfo: str,
        queues: Mapping[str, int],
        *,
        lease: float = 30,
        timeout: float = 600,
        shutdown_timeout: float = 20,
        name: str | None = None,
    ) -> None:
        for queue, slots in queues.items():
            if not re.fullmatch(r"[a-z0-9_]{1,49}", queue):
                raise ValueError(f"a queue must be 1 to 49 characters of a-z, 0-9 and _, got {queue!r}")
            if not (isinstance(slots, int) and 1 <= slots <= 1000):
                raise ValueError(f"the concurrency of queue {queue} must be between 1 and 1000, got {slots!r}")
        if not queues:
            raise ValueError("queues must name at least one queue")
        if not 0.1 <= lease <= 7 * 86400:
            raise ValueError(f"lease must be between 0.1 seconds and 7 days, got {lease}")
        if not (timeout > 0 and 0 <= shutdown_timeout <= 7 * 86400):
            raise ValueError("timeout must be above 0, and shutdown_timeout between 0 and 7 days")
        self._conninfo, self._lease, self._timeout, self._shutdown_timeout = conninfo, lease, timeout, shutdown_timeout
        self._name = name
        self._handlers: dict[str, Callable[[_Attempt], Outcome | None]] = {}
        self._may_have_jobs = dict.fromkeys(queues, True)
        self._stopping = False  # no Event, whose lock a signal handler must not take
        self._bell: socket.socket | None = None  # a byte written to it wakes the claims
        self._ended = threading.Event()

        self._changed = threading.Condition()  # guards the rest
        self._free = dict(queues)
        self._attempts: set[_Attempt] = set()
        self._idle: list[Connection] = []

    def handle(self, kind: str) -> Callable[[Handler], Handler]:
        """Decorate handler(job). Returning completes the job, with the value as its result.

        Raising fails the attempt; see also GiveUp and Release.
        """

        def register(handler: Handler) -> Handler:
            self._register(kind, handler, lambda attempt: ("complete", _encode_result(handler(attempt.job))))
            return handler

        return register

    def handle_tx(self, kind: str) -> Callable[[TxHandler], TxHandler]:
        """Decorate handler(job, conn), whose transaction also completes the job, so its effects happen exactly once."""

        def register(handler: TxHandler) -> TxHandler:
            def transact(attempt: _Attempt) -> None:
                job = attempt.job
                with self._begin(job) as conn:
                    result = _encode_result(handler(job, conn))
                    try:
                        conn.execute("SELECT pgherald.complete(%s, %s, %s)", [job.id, job.attempt, result])
                    except psycopg.Error as error:
                        if _refuses_data(error):
                            raise GiveUp(f"{_BAD_RESULT}: {error}") from error
                        raise
                    attempt.completing = True
                if not attempt.completing:  # psycopg swallows its exception Rollback
                    raise RuntimeError("the handler rolled its transaction back")

            self._register(kind, handler, transact)
            return handler

        return register

    def _register(self, kind: str, handler: object, call: Callable[[_Attempt], Outcome | None]) -> None:
        if kind in self._handlers:
            raise ValueError(f"two handlers for the kind {kind!r}")
        if inspect.iscoroutinefunction(handler):
            raise TypeError(
                f"the handler for {kind!r} runs in a thread: make it a plain function that calls asyncio.run"
            )
        self._handlers[kind] = call

    def stop(self) -> None:
        """Begin the shutdown. It may be called from any thread, and from a signal handler."""
        self._stopping = True
        self._ring()

    def run(self) -> None:
        """Work until stop is called or, in the main thread, until SIGTERM or SIGINT.

        Then stop claiming, wait for the handlers and store their outcomes. It raises if it cannot start, or if at
        shutdown it had to leave jobs to their leases. In between it outlasts any outage. A worker runs only once.
        """
        if self._bell:
            raise RuntimeError("a worker runs only once")
        if not self._handlers:
            raise RuntimeError("the worker has no handlers, and would fail every job")
        self._name = self._name or f"{socket.gethostname()}:{os.getpid()}"
        self._check_access()
        rung, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        with ExitStack() as cleanup, rung, self._bell:
            cleanup.callback(self._end)
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: self.stop()))
            beat = ("heartbeats", self._ended.is_set, self._extend_leases)
            threading.Thread(target=self._keep, args=beat, daemon=True).start()
            threading.Thread(target=self._watch_leases, daemon=True).start()
            self._keep("claims", lambda: self._stopping, lambda conn: self._claim(conn, rung))

            with self._changed:
                self._changed.wait_for(lambda: not self._attempts, self._shutdown_timeout)
                for attempt in self._attempts:
                    attempt.shut_down = not attempt.job.cancelled.is_set()
                    attempt.job.cancelled.set()
                if not self._changed.wait_for(lambda: not self._attempts, _LAST_WORDS):
                    raise RuntimeError(
                        f"{len(self._attempts)} jobs were still running or unrecorded, "
                        "and will run again when their leases expire"
                    )

    def _end(self) -> None:
        with self._changed:
            self._ended.set()
            while self._idle:
                self._idle.pop().close()

    def _ring(self) -> None:
        with suppress(OSError):  # it is full, and so has rung, or the worker has ended
            if self._bell:
                self._bell.send(b"!")

    def _check_access(self) -> None:
        """Turn a wrong address, a missing schema or a missing grant into an error at the start."""
        with connect(self._conninfo) as conn:
            set_read_committed(conn)
            try:
                conn.execute(_CLAIM, ["any", 0, "1s", self._name])
                conn.execute(_EXTEND, [[], [], "1s"])
            except (psycopg.errors.InvalidSchemaName, psycopg.errors.UndefinedFunction) as error:
                raise RuntimeError("the schema pgherald is missing or out of date: run `pgherald migrate`") from error

    def _keep(self, part: str, ended: Callable[[], bool], work: Callable[[Connection], None]) -> None:
        """Restart a part that works until its connection fails."""
        backoff = Backoff()
        while not ended():
            try:
                with connect(self._conninfo) as conn:
                    set_read_committed(conn)  # which a claim needs, whatever the database's default
                    work(conn)
            except psycopg.Error as error:
                log.warning("the worker will reconnect for %s: %s", part, error)
                self._ended.wait(backoff.next())

    def _claim(self, conn: Connection, rung: socket.socket) -> None:
        def notified(channel: str, *_: object) -> None:
            self._may_have_jobs[channel.removeprefix("pgherald_jobs_")] = True

        def lost() -> None:
            self._may_have_jobs.update(dict.fromkeys(self._free, True))

        listener = Listener(conn, [f"pgherald_jobs_{queue}" for queue in self._free], notified, lost)
        lost()  # for whatever rang while nobody listened
        while not self._stopping:
            with self._changed:
                wanted = {queue: free for queue, free in self._free.items() if free and self._may_have_jobs[queue]}
            if not wanted:
                listener.wait(bell=rung)
            for queue, free in wanted.items():
                self._may_have_jobs[queue] = False  # a ring during the claim may be for a newer job
                sent = time.monotonic()
                rows = conn.execute(_CLAIM, [queue, free, f"{self._lease:f} s", self._name]).fetchall()
                self._may_have_jobs[queue] |= len(rows) == free
                for args, job_id, number, kind, *rest in rows:
                    fields = (job_id, number, kind, None, *rest, queue, threading.Event(), self._progress)
                    self._start(_Attempt(Job(*fields), args, time.monotonic(), sent))

    def _start(self, attempt: _Attempt) -> None:
        with self._changed:
            self._attempts.add(attempt)
            self._free[attempt.job.queue] -= 1
        threading.Thread(target=self._work, args=[attempt], name=f"job {attempt.job.id}", daemon=True).start()

    def _work(self, attempt: _Attempt) -> None:
        try:
            if outcome := self._call(attempt):
                self._store(attempt.job, *outcome)
        finally:
            with self._changed:
                self._attempts.remove(attempt)
                self._free[attempt.job.queue] += 1
                self._changed.notify()
            self._ring()

    def _call(self, attempt: _Attempt) -> Outcome | None:
        try:
            if attempt.job.kind not in self._handlers:
                raise LookupError(f"the worker has no handler for the kind {attempt.job.kind!r}")
            attempt.job = replace(attempt.job, args=_decode_args(attempt.args))
            return self._handlers[attempt.job.kind](attempt)
        except Release as release:
            return "release", f"{release.delay:f} s"
        except GiveUp as error:
            return "give_up", _describe(error)
        except BaseException as error:  # sys.exit in a handler ends only its attempt
            return ("release", "0") if attempt.shut_down else ("fail", _describe(error))

    def _store(self, job: Job, verdict: str, argument: str | None, may_refuse: bool = True) -> None:
        """Storing an outcome twice is harmless, since the attempt no longer holds its job."""
        which = f"job {job.id} ({job.queue}, {job.kind}), attempt {job.attempt}"
        call = sql.SQL("SELECT pgherald.{}(%s, %s, %s)").format(sql.Identifier(verdict))
        backoff, failure = Backoff(), verdict in ("fail", "give_up")
        while not self._ended.is_set():
            try:
                with self._borrow() as conn:
                    conn.execute(call, [job.id, job.attempt, argument])
                if failure:
                    log.warning("%s failed: %s", which, argument)
                return
            except psycopg.Error as error:
                if error.sqlstate == "PH001":
                    with suppress(psycopg.Error), self._borrow() as conn:  # the lease's end does the same
                        conn.execute(_LET_GO, [[job.id], [job.attempt]])
                    log.warning("%s was cancelled, or lost its lease: outcome discarded", which)
                    return
                if may_refuse and _refuses_data(error):
                    what = _BAD_RESULT if verdict == "complete" else f"the outcome {verdict} cannot be stored"
                    text = str(argument) if failure else f"{what}: {error.diag.message_primary}"
                    verdict = "give_up" if verdict in ("complete", "give_up") else "fail"
                    self._store(job, verdict, text.encode("ascii", "backslashreplace").decode(), may_refuse=False)
                    return
                log.warning("will try again to store the outcome of %s: %s", which, error)
                self._ended.wait(backoff.next())

    def _progress(self, job: Job, value: Any) -> None:
        try:
            with self._borrow() as conn:
                conn.execute("SELECT pgherald.progress(%s, %s, %s)", [job.id, job.attempt, _to_json(value)])
        except psycopg.OperationalError as error:
            log.warning("could not store the progress of job %s: %s", job.id, error)

    @contextmanager
    def _borrow(self) -> Iterator[Connection]:
        """An attempt holds two connections at most: one for its transaction, and one for progress."""
        with self._changed:
            conn = self._idle.pop() if self._idle else None
        conn = conn or connect(self._conninfo)
        try:
            yield conn
        finally:
            with self._changed:
                if conn.info.transaction_status == TransactionStatus.IDLE and not self._ended.is_set():
                    self._idle.append(conn)
                else:
                    conn.close()

    @contextmanager
    def _begin(self, job: Job) -> Iterator[Connection]:
        """A connection that died while it was idle must not cost the job an attempt."""
        backoff, begun = Backoff(), False
        while True:
            try:
                with self._borrow() as conn, conn.transaction():
                    begun = True
                    yield conn
                return
            except psycopg.OperationalError as error:
                if begun or job.cancelled.wait(backoff.next()):
                    raise
                log.warning("will try again to begin a transaction: %s", error)

    def _extend_leases(self, conn: Connection) -> None:
        """Extend the leases of which an eighth has passed, so that short jobs cost none."""
        while not self._ended.is_set():
            now = time.monotonic()
            with self._changed:
                due = [
                    a for a in self._attempts if now - a.renewed > self._lease / 8 and now - a.started < self._timeout
                ]
            if due:
                ids, numbers = [a.job.id for a in due], [a.job.attempt for a in due]
                lost = set(conn.execute(_EXTEND, [ids, numbers, f"{self._lease:f} s"]))
                for attempt in due:
                    if (attempt.job.id, attempt.job.attempt) in lost:
                        attempt.lose()
                    else:
                        attempt.renewed = now
            self._ended.wait(min(self._lease / 4, 5))

    def _watch_leases(self) -> None:
        """Stop the handlers whose leases could not be extended: by now their jobs may be running elsewhere."""
        while not self._ended.wait(min(self._lease / 8, 1)):
            now = time.monotonic()
            with self._changed:
                for attempt in self._attempts:
                    if now - attempt.renewed > self._lease or now - attempt.started > self._timeout:
                        attempt.lose()


def _to_json(value: Any) -> str | None:
    return None if value is None else json.dumps(value, allow_nan=False)


def _decode_args(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:  # a number of thousands of digits, or very deep nesting
        raise GiveUp(f"the arguments do not decode: {error}") from error


def _encode_result(value: Any) -> str | None:
    """Running the handler again would only repeat its effects."""
    try:
        return _to_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise GiveUp(f"{_BAD_RESULT}: {error}") from error


def _refuses_data(error: psycopg.Error) -> bool:
    return (error.sqlstate or "").startswith(("22", "54"))


def _describe(error: BaseException) -> str:
    """Put the cause first, since Postgres keeps only the start, and leave out what it cannot store."""
    text = "".join([*traceback.format_exception_only(error), "\n", *traceback.format_exception(error)])
    return text[:8192].replace("\0", "\ufffd").encode(errors="replace").decode()
