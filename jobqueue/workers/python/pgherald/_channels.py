"""A subscriber that resumes."""

import re
import threading
from collections import deque
from collections.abc import Generator, Iterator
from typing import Literal, NamedTuple

import psycopg

from ._connection import Backoff, Connection, Listener, connect, log


class Message(NamedTuple):
    position: int  # counts from 1 in each channel, without holes
    payload: str


class PrunedError(Exception):
    """Retention has removed messages that the subscriber has not had."""


class AheadError(Exception):
    """The position is beyond the channel's last, as after a restore from a backup."""


Start = int | Literal["latest", "oldest"]

_NOTIFICATION = re.compile(r"([0-9]{1,19})(?: (.*))?", re.DOTALL)
# Not supported, bad data, no such schema, no such function or no right to it. A refused login has no code in libpq.
_LASTING = ("0A", "22", "3F", "42")
# The right to read history is checked now, not at the first gap: Postgres does that even for a call that is never made.
_LAST = "SELECT pgherald.last_position(%s), (SELECT pos FROM pgherald.history('') WHERE (SELECT false))"
_PAGE = """SELECT pos, payload FROM (
        SELECT pos, payload, sum(octet_length(payload)) OVER (ORDER BY pos ROWS UNBOUNDED PRECEDING) AS bytes
        FROM pgherald.history(%s, %s)) sized
    WHERE bytes <= 4194304 ORDER BY pos"""


def subscribe(
    conninfo: str, channel: str, after: Start, *, stop: threading.Event | None = None
) -> Generator[Message, None, None]:
    """Yield each message after the given position, once and in order; 0 is the channel's beginning.

    Once connected it outlasts any outage, and ends within a second of stop being set. It raises
    PrunedError, AheadError, or a refusal such as a missing grant.
    """
    if after not in ("latest", "oldest") and not (isinstance(after, int) and after >= 0):
        raise ValueError(f"after must be a position, 'latest' or 'oldest', got {after!r}")
    if not 1 <= len(channel.encode()) <= 63 or "\0" in channel:
        raise ValueError("channel must be 1 to 63 bytes long, none of them zero")
    stop = stop or threading.Event()
    cursor, backoff, connected = _Cursor(channel, after), Backoff(), False
    while not stop.is_set():
        try:
            with connect(conninfo) as conn:
                connected = True
                for message in cursor.follow(conn, stop):
                    if stop.is_set():
                        return
                    cursor.after = message.position
                    yield message
        except psycopg.Error as error:
            if error.sqlstate == "PH003":
                raise PrunedError(error.diag.message_primary) from error
            if not connected or (error.sqlstate or "").startswith(_LASTING):
                raise
            log.warning("the subscriber of %s will reconnect: %s", channel, error)
            stop.wait(backoff.next())


class _Cursor:
    """The caller of follow moves after at each message."""

    def __init__(self, channel: str, after: Start) -> None:
        self.channel, self.after = channel, after
        self._may_have_lost = True
        # When it is full the oldest are dropped, which shows as a gap that history fills.
        self._waiting: deque[re.Match[str]] = deque(maxlen=4096)

    @property
    def _position(self) -> int:
        return self.after if isinstance(self.after, int) else 0

    def follow(self, conn: Connection, stop: threading.Event) -> Iterator[Message]:
        self._waiting.clear()
        self._lost()
        listener = Listener(conn, [self.channel], self._notified, self._lost)
        while not stop.is_set():
            if self._may_have_lost:
                self._may_have_lost = False
                yield from self._catch_up(conn)
            elif not self._waiting:
                listener.wait(timeout=1)
            else:
                position, payload = self._waiting.popleft().groups()
                if payload is not None and int(position) == self._position + 1:
                    yield Message(int(position), payload)
                else:
                    yield from self._read_until(conn, int(position))

    def _notified(self, _: str, payload: str) -> None:
        if match := _NOTIFICATION.fullmatch(payload):
            self._waiting.append(match)

    def _lost(self) -> None:
        self._may_have_lost = True

    def _catch_up(self, conn: Connection) -> Iterator[Message]:
        [(last, _)] = conn.execute(_LAST, [self.channel])
        if self._position > last:
            raise AheadError(f"the channel {self.channel} is at {last}, not {self._position}")
        if self.after != "latest":
            yield from self._read_until(conn, last)
        if not isinstance(self.after, int):
            self.after = last

    def _read_until(self, conn: Connection, goal: int) -> Iterator[Message]:
        while self._position < goal:
            page = conn.execute(_PAGE, [self.channel, None if self.after == "oldest" else self.after]).fetchall()
            if not page:
                return
            yield from map(Message._make, page)
