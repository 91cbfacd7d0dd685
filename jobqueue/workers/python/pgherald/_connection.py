"""The connections that a worker or a subscriber opens for itself."""

import asyncio
import logging
import random
import selectors
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import PGnotify

Connection = psycopg.Connection[Any]
AsyncConnection = psycopg.AsyncConnection[Any]

log = logging.getLogger("pgherald")

# With these a connection to a host that has vanished fails within half a minute.
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "client_encoding": "UTF8",
}
# The codes of the warnings by which pgherald, with on_loss = "warn", tells that notifications were lost.
_LOSSES = ("08006", "54000")


def connect(conninfo: str) -> Connection:
    settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(conninfo)
    return psycopg.connect(autocommit=True, **settings)


async def connect_async(conninfo: str) -> AsyncConnection:
    settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(conninfo)
    return await psycopg.AsyncConnection.connect(autocommit=True, **settings)


def listen_to(channels: Iterable[str]) -> sql.Composed:
    return sql.SQL("; ").join(sql.SQL("LISTEN {}").format(sql.Identifier(channel)) for channel in channels)


class Listener:
    """Calls notified(channel, payload, sender), and lost() when pgherald tells that notifications may have been lost.

    The calls happen during the connection's queries, and in wait.
    """

    def __init__(
        self, conn: Connection | AsyncConnection, notified: Callable[[str, str, int], None], lost: Callable[[], None]
    ) -> None:
        self._conn, self._notified = conn, notified
        # Beside calling the handlers of add_notify_handler, psycopg 3.2.4 to 3.2.9 keeps each notification for good.
        conn.pgconn.notify_handler = self._pass_on
        conn.add_notice_handler(lambda notice: lost() if notice.sqlstate in _LOSSES else None)

    def wait(self, timeout: float | None = None, bell: socket.socket | None = None) -> None:
        if self._dispatch():  # libpq may have read some along with the last answer
            return
        # Connection.notifies has no timeout before psycopg 3.2, and cannot watch a second socket.
        with selectors.DefaultSelector() as selector:
            selector.register(self._conn, selectors.EVENT_READ)
            if bell:
                selector.register(bell, selectors.EVENT_READ)
            ready = [key.fileobj for key, _ in selector.select(timeout)]
        if bell and bell in ready:
            bell.recv(4096)
        self._conn.pgconn.consume_input()
        self._dispatch()

    async def wait_async(self) -> None:
        if self._dispatch():
            return
        loop, descriptor, readable = asyncio.get_running_loop(), self._conn.fileno(), asyncio.Event()
        loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
        self._conn.pgconn.consume_input()
        self._dispatch()

    def _dispatch(self) -> bool:
        found = False
        while notification := self._conn.pgconn.notifies():
            self._pass_on(notification)
            found = True
        return found

    def _pass_on(self, notification: PGnotify) -> None:
        encoding = self._conn.info.encoding
        self._notified(notification.relname.decode(encoding), notification.extra.decode(encoding), notification.be_pid)


class Backoff:
    """Spaces out retries, from 50 ms to 2 s, and starts over after a quiet spell."""

    def __init__(self) -> None:
        self._delay = self._last = 0.0

    def next(self) -> float:
        self._delay = 0.05 if time.monotonic() - self._last > 7 else min(max(2 * self._delay, 0.05), 2)
        self._last = time.monotonic()
        return random.uniform(self._delay / 2, self._delay)
