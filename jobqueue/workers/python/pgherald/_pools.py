"""A worker's connections: its own, for short statements, and those that it lends to handlers."""

import asyncio
import os
import socket
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus

from ._connection import AsyncConnection, Backoff, Connection, connect, connect_async, log

AnyConnection = TypeVar("AnyConnection", Connection, AsyncConnection)

# pgherald finds a backend for a client whose application_name ends like this, however full the pool is.
_WORKER = "pgherald-worker"
_MAX_SHARED = 8
# After these the connection is as good as before: bad data, a limit, a lock timeout, or one of the schema's own.
_HARMLESS = ("22", "54", "55P03", "PH")


class Pools:
    def __init__(self, conninfo: str) -> None:
        settings = conninfo_to_dict(conninfo)
        name = settings.get("application_name") or os.getenv("PGAPPNAME") or settings.get("fallback_application_name")
        self._conninfo = conninfo
        self._own_conninfo = make_conninfo(
            conninfo, application_name=f"{name or ''} {_WORKER}".strip(), client_encoding="UTF8"
        )
        self._turns = threading.Semaphore(_MAX_SHARED)

        self._lock = threading.Lock()  # guards the rest
        self._closed = False
        self._busy: set[Connection | AsyncConnection] = set()
        self._shared: list[Connection] = []
        self._for_handlers: list[Connection] = []
        self._for_async_handlers: list[AsyncConnection] = []

    @contextmanager
    def session(self) -> Iterator[Connection]:
        """Lend a new connection of the worker's own."""
        conn = self._open_own()
        try:
            yield conn
        finally:
            self._give_back(conn, None)

    def query(self, text: str, values: Sequence[Any]) -> list[Any]:
        """Run a statement on one of the few connections that the attempts share. Handlers cannot use them up."""
        with self._turns:
            reused = self._take(self._shared)
            conn, reusable = reused or self._open_own(), False
            try:
                if not reused:
                    # A job that an open transaction has locked must not keep a backend from the heartbeats.
                    conn.execute("SET lock_timeout = '200ms'")
                rows = conn.execute(text, values).fetchall()
                reusable = True
                return rows
            except psycopg.Error as error:
                reusable = (error.sqlstate or "").startswith(_HARMLESS)  # otherwise it may lead to a standby, for one
                raise
            finally:
                self._give_back(conn, self._shared if reusable else None)

    @contextmanager
    def transaction(self, cancelled: threading.Event) -> Iterator[Connection]:
        """A connection that died while it was idle, or leads to a standby, must not cost the job an attempt."""
        backoff = Backoff()
        with ExitStack() as stack:
            while True:
                conn = None
                try:
                    conn = self._take(self._for_handlers) or self._adopt(connect(self._conninfo))
                    conn.read_only = False  # which a standby refuses at BEGIN
                    begun = ExitStack()
                    begun.enter_context(conn.transaction())
                    break
                except psycopg.Error as error:
                    self._give_back(conn, None)
                    if cancelled.wait(backoff.next()):
                        raise
                    log.warning("will try again to begin a transaction: %s", error)
            stack.callback(self._give_back, conn, self._for_handlers)
            stack.push(begun)
            with _must_commit(conn):
                yield conn

    @asynccontextmanager
    async def transaction_async(self) -> AsyncIterator[AsyncConnection]:
        backoff = Backoff()
        async with AsyncExitStack() as stack:
            while True:
                conn = None
                try:
                    conn = self._take(self._for_async_handlers) or self._adopt(await connect_async(self._conninfo))
                    await conn.set_read_only(False)
                    begun = AsyncExitStack()
                    await begun.enter_async_context(conn.transaction())
                    break
                except BaseException as error:
                    self._give_back(conn, None)
                    if not isinstance(error, psycopg.Error):
                        raise
                    log.warning("will try again to begin a transaction: %s", error)
                await asyncio.sleep(backoff.next())
            stack.callback(self._give_back, conn, self._for_async_handlers)
            stack.push_async_exit(begun)
            with _must_commit(conn):
                yield conn

    def close(self) -> None:
        """Close the idle connections, and fail whatever waits on the others: the server may never answer."""
        with self._lock:
            self._closed = True
            for idle in (self._shared, self._for_handlers, self._for_async_handlers):
                while idle:
                    idle.pop().pgconn.finish()
            for conn in self._busy:
                with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(conn.fileno())) as copy:
                    copy.shutdown(socket.SHUT_RDWR)

    def _open_own(self) -> Connection:
        conn = self._adopt(connect(self._own_conninfo))
        try:
            conn.execute("SET default_transaction_isolation = 'read committed'")  # which a claim needs
        except BaseException:
            self._give_back(conn, None)
            raise
        return conn

    def _take(self, idle: list[AnyConnection]) -> AnyConnection | None:
        with self._lock:
            if not idle:
                return None
            self._busy.add(idle[-1])
            return idle.pop()

    def _adopt(self, conn: AnyConnection) -> AnyConnection:
        with self._lock:
            if self._closed:
                conn.pgconn.finish()
                raise psycopg.OperationalError("the worker has stopped")
            self._busy.add(conn)
        return conn

    def _give_back(self, conn: AnyConnection | None, idle: list[AnyConnection] | None) -> None:
        if conn is None:
            return
        with self._lock:
            self._busy.remove(conn)
            if idle is None or self._closed or conn.info.transaction_status != TransactionStatus.IDLE:
                conn.pgconn.finish()
            else:
                idle.append(conn)


@contextmanager
def _must_commit(conn: Connection | AsyncConnection) -> Iterator[None]:
    """psycopg ends a transaction in silence after its exception Rollback, and after an error that was caught."""
    try:
        yield
    except psycopg.Rollback as error:
        raise RuntimeError("the handler rolled its transaction back") from error
    if conn.info.transaction_status == TransactionStatus.INERROR:
        raise RuntimeError("the transaction had failed, and was rolled back")
