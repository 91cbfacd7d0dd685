"""What a handler gets."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Protocol, TypeVar

from ._database import AsyncDatabase, Database, Exchange, run, run_async
from ._errors import Suspended
from ._json import decode, encode, to_json

T = TypeVar("T")

BAD_RESULT = "the handler succeeded, but its result cannot be stored"


class Signal(NamedTuple):
    timed_out: bool
    payload: Any


class Predecessor(NamedTuple):
    id: int
    status: str
    result: Any


class Store(Protocol):
    """Where a job's methods keep what they are given: the database, or a test's memory. Values are the text of JSON.

    The methods that return an Exchange are for a handler's transaction. The others block.
    """

    transactional: bool  # the handler is one of handle_tx

    def progress(self, value: str | None) -> None: ...
    def complete_in_tx(self, result: str | None) -> Exchange[None]: ...
    def find_step(self, name: str) -> str | None: ...
    def find_step_in_tx(self, name: str) -> Exchange[str | None]: ...
    def save_step(self, name: str, value: str) -> str | None: ...
    def save_step_in_tx(self, name: str, value: str) -> Exchange[str | None]: ...
    def sleep(self, name: str, seconds: float) -> bool: ...
    def await_signal(self, name: str, timeout: float | None) -> tuple[str, str | None]: ...
    def results(self) -> list[tuple[int, str, str | None]]: ...
    def off_loop(self, call: Callable[[], T]) -> Awaitable[T]: ...


@dataclass(frozen=True, eq=False)
class BaseJob:
    """One attempt at a job. Middleware sees this much of a Job or an AsyncJob."""

    id: int
    attempt: int  # starts at 1 and rises with every claim, so also after a wait or a release
    kind: str
    args: Any  # a number that a float would round comes as a Decimal
    key: str | None
    priority: int
    max_attempts: int
    created_at: datetime
    queue: str
    tenant: str | None
    meta: dict[str, Any]
    attempts_left: int  # how many follow if this one fails
    #: Set when the job is cancelled, its lease is lost, its timeout has passed, or shutdown will wait no longer.
    #: An async handler's task is cancelled then. A thread cannot be, so a long plain handler should look, and raise.
    cancelled: threading.Event = field(repr=False)
    _store: Store = field(repr=False)


class Job(BaseJob):
    """What a plain handler gets."""

    def progress(self, value: Any) -> None:
        """Store JSON that pgherald.jobs shows at once, outside the handler's transaction."""
        self._store.progress(to_json(value))

    def complete(self, tx: Database, result: Any = None) -> None:
        """Complete the job in your transaction, whose effects then happen exactly once. Commit before returning."""
        run(tx, self._store.complete_in_tx(encode(BAD_RESULT, result)))

    def step(self, name: str, work: Callable[[], Any]) -> Any:
        """Call work unless an attempt has saved this step, and save its value as JSON at once. Return the saved value.

        It raises inside handle_tx or the work of a step_tx, since a rollback would undo the work and leave the step.
        """
        _require_no_transaction(self._store, name)
        saved = self._store.find_step(name)
        if saved is None:
            saved = self._store.save_step(name, _encode_step(name, work()))
        return decode(f"the step {name}", saved)

    def step_tx(self, tx: Database, name: str, work: Callable[[], Any]) -> Any:
        """Do as step does, saving the value in your transaction, so that what work does there happens exactly once."""
        saved = self._store.find_step(name) or run(tx, self._store.find_step_in_tx(name))
        if saved is None:
            with _inside_step_tx(self._store):
                value = _encode_step(name, work())
            saved = run(tx, self._store.save_step_in_tx(name, value))
        return decode(f"the step {name}", saved)

    def sleep(self, name: str, seconds: float) -> None:
        """End the attempt by raising Suspended, unless the time has passed since an attempt first came here."""
        _sleep(self._store, name, seconds)

    def await_signal(self, name: str, timeout: float | None) -> Signal:
        """Return the signal of that name, or that it timed out. Until then, end the attempt by raising Suspended."""
        return _read_signal(name, *self._store.await_signal(name, timeout))

    def results(self) -> list[Predecessor]:
        """Tell how the jobs of `after` ended."""
        return _read_results(self._store.results())


class AsyncJob(BaseJob):
    """What an async handler gets. Its methods are those of Job, to be awaited, and work may be async."""

    async def progress(self, value: Any) -> None:
        text = to_json(value)
        await self._store.off_loop(lambda: self._store.progress(text))

    async def complete(self, tx: AsyncDatabase, result: Any = None) -> None:
        await run_async(tx, self._store.complete_in_tx(encode(BAD_RESULT, result)))

    async def step(self, name: str, work: Callable[[], Any]) -> Any:
        store = self._store
        _require_no_transaction(store, name)
        saved = await store.off_loop(lambda: store.find_step(name))
        if saved is None:
            value = _encode_step(name, await _value_of(work))
            saved = await store.off_loop(lambda: store.save_step(name, value))
        return decode(f"the step {name}", saved)

    async def step_tx(self, tx: AsyncDatabase, name: str, work: Callable[[], Any]) -> Any:
        store = self._store
        saved = await store.off_loop(lambda: store.find_step(name)) or await run_async(tx, store.find_step_in_tx(name))
        if saved is None:
            with _inside_step_tx(store):
                value = _encode_step(name, await _value_of(work))
            saved = await run_async(tx, store.save_step_in_tx(name, value))
        return decode(f"the step {name}", saved)

    async def sleep(self, name: str, seconds: float) -> None:
        await self._store.off_loop(lambda: _sleep(self._store, name, seconds))

    async def await_signal(self, name: str, timeout: float | None) -> Signal:
        return _read_signal(name, *await self._store.off_loop(lambda: self._store.await_signal(name, timeout)))

    async def results(self) -> list[Predecessor]:
        return _read_results(await self._store.off_loop(self._store.results))


# The job in the work of whose step_tx the caller is. Steps that merely run beside that work see none.
_step_tx_of: ContextVar[Store | None] = ContextVar("pgherald step_tx", default=None)


@contextmanager
def _inside_step_tx(store: Store) -> Iterator[None]:
    before = _step_tx_of.set(store)
    try:
        yield
    finally:
        _step_tx_of.reset(before)


def _require_no_transaction(store: Store, name: str) -> None:
    if store.transactional or _step_tx_of.get() is store:
        cause = "whose rollback would undo its work and leave it saved"
        raise RuntimeError(f"the step {name} cannot run inside handle_tx or step_tx, {cause}: use step_tx, or handle")


async def _value_of(work: Callable[[], Any]) -> Any:
    value = work()
    return await value if inspect.isawaitable(value) else value


def _encode_step(name: str, value: Any) -> str:
    return encode(f"the value of the step {name} cannot be stored", value) or "null"


def _sleep(store: Store, name: str, seconds: float) -> None:
    if not store.sleep(name, seconds):
        raise Suspended(f"the job sleeps in the step {name}")


def _read_signal(name: str, state: str, payload: str | None) -> Signal:
    if state == "suspended":
        raise Suspended(f"the job awaits the signal {name}")
    return Signal(state == "timed_out", decode(f"the signal {name}", payload))


def _read_results(rows: list[tuple[int, str, str | None]]) -> list[Predecessor]:
    return [Predecessor(job_id, status, decode(f"the result of job {job_id}", text)) for job_id, status, text in rows]
