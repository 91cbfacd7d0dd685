"""A subscriber that resumes."""

import asyncio
import inspect
import re
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing
from typing import Any, NamedTuple

import psycopg

from ._connection import Backoff, Listener, connect, connect_async, listen_to, log


class _Pair(NamedTuple):
    position: int  # counts from 1 in each channel, without holes
    payload: str


class Message(_Pair):
    """Unpacks as (position, payload)."""

    cursor: str = ""  # resumes after this message


class PrunedError(Exception):
    """Retention has removed messages that the subscriber has not had."""


class AheadError(Exception):
    """The subscriber has had messages that the database has not: it was restored, or failed over."""


_NOTIFICATION = re.compile(r"([0-9]{1,19})(?: (.*))?", re.DOTALL)
# Not supported, bad data, no such schema, no such function or no right to it. A refused login has no code in libpq.
_LASTING = ("0A", "22", "3F", "42")
_EPOCH_CHANNEL = "pgherald_epoch"  # notified when the epoch or the sequencer has changed
_NAMED_STARTS = {"latest": -1, "oldest": -2}
_MAX_WAITING = 4096  # beyond this many notifications, history serves
# The first row has no payload.
_PAGE = "SELECT stem, sequencer, after, last, payload FROM pgherald._read_page(%s, %s, %s)"


def subscribe(
    conninfo: str,
    channel: str,
    after: str | int,
    *,
    on_start: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
) -> Generator[Message, None, None]:
    """Yield each message after a cursor, a position, "latest" or "oldest", once and in order.

    on_start gets the first cursor, before any message. Once connected it outlasts any outage, and ends within
    a second of stop being set. It raises PrunedError, AheadError, or a refusal such as a missing grant.
    """
    stop = stop or threading.Event()
    for event in _follow_through_outages(conninfo, _Place(channel, after), stop):
        if stop.is_set():
            return
        if isinstance(event, Message):
            yield event
        elif on_start:
            on_start(event)
            on_start = None


async def subscribe_async(
    conninfo: str, channel: str, after: str | int, *, on_start: Callable[[str], object] | None = None
) -> AsyncGenerator[Message, None]:
    """Do as subscribe does, under asyncio, until it is closed or its task is cancelled. on_start may be async."""
    async with aclosing(_follow_through_outages_async(conninfo, _Place(channel, after))) as events:
        async for event in events:
            if isinstance(event, Message):
                yield event
            elif on_start:
                started = on_start(event)
                on_start = None
                if inspect.isawaitable(started):
                    await started


class _Place:
    """Where a subscription stands, and what it has heard since it last read history."""

    def __init__(self, channel: str, after: str | int) -> None:
        if not isinstance(after, str) and not (isinstance(after, int) and after >= 0):
            raise ValueError(f"after must be a cursor, a position, 'latest' or 'oldest', got {after!r}")
        if not 1 <= len(channel.encode()) <= 63 or "\0" in channel:
            raise ValueError("channel must be 1 to 63 bytes long, none of them zero")
        self.channel = channel
        self._cursor = after if isinstance(after, str) and after not in _NAMED_STARTS else None
        self._position = _NAMED_STARTS.get(after, 0) if isinstance(after, str) else after
        self._stem = ""  # of the cursors
        self._sequencer = 0  # the only process whose notifications are believed
        self.must_read = True
        self._waiting: deque[tuple[re.Match[str], int]] = deque()

    def heard(self) -> Iterator[Message]:
        """Yield what the notifications have brought, as far as they can be believed."""
        while self._waiting and not self.must_read:
            match, sender = self._waiting.popleft()
            position, payload = int(match[1]), match[2]
            if sender == self._sequencer and position == self._position + 1 and payload is not None:
                yield self._advance(payload)
            else:
                self.must_read = position > self._position

    def notified(self, channel: str, payload: str, sender: int) -> None:
        if channel == _EPOCH_CHANNEL or len(self._waiting) == _MAX_WAITING:
            self.lost()
        elif match := _NOTIFICATION.fullmatch(payload):
            self._waiting.append((match, sender))

    def lost(self) -> None:
        self.must_read = True

    def begin_read(self) -> list[Any]:
        """Return the parameters of _PAGE."""
        self.must_read = False
        self._waiting.clear()  # the read covers them
        return [self.channel, self._cursor, self._position]

    def read(self, page: list[Any]) -> Iterator[Message | str]:
        """Yield the cursor that the database has checked, then the messages."""
        head, *rows = page
        self._stem, self._sequencer, after, last, _ = head
        yield self._move_to(after)
        for *_, payload in rows:
            yield self._advance(payload)
        if self._position < last:
            self.must_read = True

    def _move_to(self, position: int) -> str:
        self._position = position
        self._cursor = f"{self._stem}{position}"
        return self._cursor

    def _advance(self, payload: str) -> Message:
        message = Message(self._position + 1, payload)
        message.cursor = self._move_to(message.position)
        return message


def _follow_through_outages(conninfo: str, place: _Place, stop: threading.Event) -> Iterator[Message | str]:
    backoff, connected = Backoff(), False
    while not stop.is_set():
        try:
            with connect(conninfo) as conn:
                connected = True
                listener = Listener(conn, place.notified, place.lost)
                conn.execute(listen_to([_EPOCH_CHANNEL, place.channel]))
                place.lost()
                while not stop.is_set():
                    yield from place.heard()
                    if place.must_read:
                        yield from place.read(conn.execute(_PAGE, place.begin_read()).fetchall())
                    else:
                        listener.wait(timeout=1)
        except psycopg.Error as error:
            _raise_if_lasting(error, place, connected)
            stop.wait(backoff.next())


async def _follow_through_outages_async(conninfo: str, place: _Place) -> AsyncGenerator[Message | str, None]:
    backoff, connected = Backoff(), False
    while True:
        try:
            async with await connect_async(conninfo) as conn:
                connected = True
                listener = Listener(conn, place.notified, place.lost)
                await conn.execute(listen_to([_EPOCH_CHANNEL, place.channel]))
                place.lost()
                while True:
                    for message in place.heard():
                        yield message
                    if place.must_read:
                        answer = await conn.execute(_PAGE, place.begin_read())
                        for event in place.read(await answer.fetchall()):
                            yield event
                    else:
                        await listener.wait_async()
        except psycopg.Error as error:
            _raise_if_lasting(error, place, connected)
            await asyncio.sleep(backoff.next())


def _raise_if_lasting(error: psycopg.Error, place: _Place, connected: bool) -> None:
    if error.sqlstate == "PH003":
        raise PrunedError(error.diag.message_primary) from error
    if error.sqlstate == "PH004":
        raise AheadError(error.diag.message_primary) from error
    if not connected or (error.sqlstate or "").startswith(_LASTING):
        raise error
    log.warning("the subscriber of %s will reconnect: %s", place.channel, error)
