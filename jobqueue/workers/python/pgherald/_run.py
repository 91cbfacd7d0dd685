"""One call of Worker.run or Worker.drain: its claims, its leases and its shutdown.

Each has a thread, so that neither a handler that blocks the loop nor a silent server holds up the others.
"""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from ._attempt import CLAIM, SHUTDOWN, Attempt, Claimed
from ._connection import Backoff, Connection, Listener, listen_to, log
from ._pools import Pools

_EXTEND = "SELECT id, attempt FROM pgherald._extend_many(%s::bigint[], %s::int[], %s)"
_LAST_WORDS = 5  # seconds for interrupted handlers to return, and for their outcomes to be stored


@dataclass(frozen=True)
class Settings:
    conninfo: str
    queues: Mapping[str, int]
    lease: float
    timeout: float
    shutdown_timeout: float
    name: str | None


class Run:
    """dispatch calls an attempt's handler, and returns its result."""

    def __init__(self, settings: Settings, name: str, dispatch: Callable[[Attempt], str | None]) -> None:
        self._settings, self._name, self._dispatch = settings, name, dispatch
        self._pools = Pools(settings.conninfo)
        self._may_have_jobs = dict.fromkeys(settings.queues, True)
        self._stopping = threading.Event()
        self._ended = threading.Event()
        self._bell: socket.socket | None = None  # a byte written to it wakes the claims

        self._changed = threading.Condition()  # guards the rest
        self._free = dict(settings.queues)
        self._attempts: set[Attempt] = set()
        self._claiming = False

    def start(self) -> None:
        """Begin to work in the background, until shut_down."""
        self._start_leases()
        self._claiming = True
        _spawn("claims", self._keep_claiming)

    def shut_down(self) -> None:
        self._stopping.set()
        self._ring()
        try:
            with self._changed:
                # A claim in flight may still bring jobs, or may never be answered.
                self._changed.wait_for(lambda: not (self._claiming or self._attempts), self._settings.shutdown_timeout)
                for attempt in self._attempts:
                    attempt.interrupt(SHUTDOWN)
                if not self._changed.wait_for(lambda: not self._attempts, _LAST_WORDS):
                    raise RuntimeError(
                        f"{len(self._attempts)} jobs were still running or unrecorded, "
                        "and will run again when their leases expire"
                    )
        finally:
            self.end()

    def drain(self) -> None:
        self._start_leases()
        try:
            with self._pools.session() as conn:
                while True:
                    was_idle = not self._attempts  # one that ends during the claims may free a job that they miss
                    claimed = sum(self._claim_from(queue, conn) for queue, free in self._free.items() if free)
                    if was_idle and not claimed:
                        return
                    with self._changed:
                        if self._attempts:
                            self._changed.wait()
        finally:
            self.end()

    def end(self) -> None:
        self._stopping.set()
        self._ended.set()
        self._ring()
        with self._changed:
            for attempt in self._attempts:
                attempt.interrupt(SHUTDOWN)
        self._pools.close()

    def _start_leases(self) -> None:
        """First turn a wrong address, a missing schema or a missing grant into an error."""
        try:
            self._pools.query(CLAIM, ["any", 0, "1s", self._name])
            self._pools.query(_EXTEND, [[], [], "1s"])
        except (psycopg.errors.InvalidSchemaName, psycopg.errors.UndefinedFunction) as error:
            raise RuntimeError("the schema pgherald is missing or out of date: run `pgherald migrate`") from error
        _spawn("heartbeats", lambda: self._keep("heartbeats", self._ended, self._extend_leases))
        _spawn("leases", self._watch_leases)

    def _ring(self) -> None:
        with suppress(OSError):  # it is full, and so has rung, or the claims have ended
            if self._bell:
                self._bell.send(b"!")

    def _keep(self, part: str, until: threading.Event, work: Callable[[Connection], None]) -> None:
        """Restart a part that works until its connection fails."""
        backoff = Backoff()
        while not until.is_set():
            try:
                with self._pools.session() as conn:
                    work(conn)
            except Exception as error:
                if not until.is_set():
                    log.warning("the worker will reconnect for %s: %s", part, error)
                until.wait(backoff.next())

    def _keep_claiming(self) -> None:
        rung, bell = socket.socketpair()
        with rung, bell:
            bell.setblocking(False)
            self._bell = bell
            self._keep("claims", self._stopping, lambda conn: self._claim(conn, rung))
        with self._changed:
            self._claiming = False
            self._changed.notify()

    def _claim(self, conn: Connection, rung: socket.socket) -> None:
        def notified(channel: str, *_: object) -> None:
            self._may_have_jobs[channel.removeprefix("pgherald_jobs_")] = True

        def lost() -> None:
            self._may_have_jobs.update(dict.fromkeys(self._free, True))

        listener = Listener(conn, notified, lost)
        conn.execute(listen_to(f"pgherald_jobs_{queue}" for queue in self._free))
        lost()  # for whatever rang while nobody listened
        while not self._stopping.is_set():
            wanted = [queue for queue, free in self._free.items() if free and self._may_have_jobs[queue]]
            if not wanted:
                listener.wait(bell=rung)
            for queue in wanted:
                self._claim_from(queue, conn)

    def _claim_from(self, queue: str, conn: Connection) -> int:
        wanted, sent = self._free[queue], time.monotonic()
        self._may_have_jobs[queue] = False  # a ring during the claim may be for a newer job
        rows = conn.execute(CLAIM, [queue, wanted, f"{self._settings.lease:f} s", self._name]).fetchall()
        self._may_have_jobs[queue] |= len(rows) == wanted
        for row in rows:
            self._start(Attempt(queue, Claimed(*row), sent, self._pools, self._ended))
        return len(rows)

    def _start(self, attempt: Attempt) -> None:
        with self._changed:
            _spawn(f"job {attempt.row.id}", lambda: self._work(attempt))
            self._attempts.add(attempt)
            self._free[attempt.queue] -= 1

    def _work(self, attempt: Attempt) -> None:
        try:
            attempt.run(lambda: self._dispatch(attempt))
        finally:
            with self._changed:
                self._attempts.remove(attempt)
                self._free[attempt.queue] += 1
                self._changed.notify()
            self._ring()

    def _extend_leases(self, conn: Connection) -> None:
        """Extend the leases of which an eighth has passed, so that short jobs cost none."""
        lease, timeout = self._settings.lease, self._settings.timeout
        while not self._ended.is_set():
            now = time.monotonic()
            with self._changed:
                due = [a for a in self._attempts if now - a.renewed > lease / 8 and now - a.started < timeout]
            if due:
                ids, numbers = [a.row.id for a in due], [a.row.attempt for a in due]
                lost = set(conn.execute(_EXTEND, [ids, numbers, f"{lease:f} s"]))
                for attempt in due:
                    if (attempt.row.id, attempt.row.attempt) in lost:
                        attempt.lose()
                    else:
                        attempt.renewed = now
            self._ended.wait(min(lease / 4, 5))

    def _watch_leases(self) -> None:
        """Stop the handlers whose leases could not be extended: by now their jobs may be running elsewhere."""
        while not self._ended.wait(min(self._settings.lease / 8, 1)):
            now = time.monotonic()
            with self._changed:
                for attempt in self._attempts:
                    if now - attempt.started > self._settings.timeout:
                        attempt.interrupt("the job's timeout has passed")
                    elif now - attempt.renewed > self._settings.lease:
                        attempt.lose()


def _spawn(name: str, work: Callable[[], None]) -> None:
    """The thread is a daemon, since a handler or a login that hangs must not keep the process alive."""
    threading.Thread(target=work, name=f"pgherald {name}", daemon=True).start()
