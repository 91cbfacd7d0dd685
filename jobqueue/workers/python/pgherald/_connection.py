"""The connections that a worker or a subscriber opens for itself."""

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

Connection = psycopg.Connection[Any]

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


def connect(conninfo: str) -> Connection:
    settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(conninfo)
    return psycopg.connect(autocommit=True, **settings)


def set_read_committed(conn: Connection) -> None:
    conn.execute("SET default_transaction_isolation = 'read committed'")


class Listener:
    """Calls notified(channel, payload, sender), and lost() at a warning, by which pgherald may tell of a loss.

    The calls happen during the connection's queries, and in wait.
    """

    def __init__(
        self,
        conn: Connection,
        channels: Iterable[str],
        notified: Callable[[str, str, int], None],
        lost: Callable[[], None],
    ) -> None:
        self._conn, self._notified = conn, notified
        conn.add_notify_handler(
            lambda notification: notified(notification.channel, notification.payload, notification.pid)
        )
        conn.add_notice_handler(lambda _: lost())
        for channel in channels:
            conn.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))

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

    def _dispatch(self) -> bool:
        encoding, found = self._conn.info.encoding, False
        while notification := self._conn.pgconn.notifies():
            channel, payload = notification.relname.decode(encoding), notification.extra.decode(encoding)
            self._notified(channel, payload, notification.be_pid)
            found = True
        return found


class Backoff:
    """Spaces out retries, from 50 ms to 2 s, and starts over after a quiet spell."""

    def __init__(self) -> None:
        self._delay = self._last = 0.0

    def next(self) -> float:
        self._delay = 0.05 if time.monotonic() - self._last > 7 else min(max(2 * self._delay, 0.05), 2)
        self._last = time.monotonic()
        return random.uniform(self._delay / 2, self._delay)
