"""The worker: its handlers, and the ways to run it."""

import asyncio
import inspect
import os
import re
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from ._attempt import Attempt, settle
from ._connection import AsyncConnection, Connection
from ._job import BAD_RESULT, AsyncJob, BaseJob, Job
from ._json import encode
from ._run import Run, Settings
from ._send import Middleware

Handler = TypeVar("Handler", bound=Callable[[Job], Any] | Callable[[AsyncJob], Any])
TxHandler = TypeVar("TxHandler", bound=Callable[[Job, Connection], Any] | Callable[[AsyncJob, AsyncConnection], Any])


class _Handler(NamedTuple):
    call: Callable[..., Any]
    is_async: bool
    has_tx: bool


class Worker:
    """Runs the jobs of some queues. Register handlers with handle or handle_tx, then call run.

    A plain handler runs in a thread of its own. All async handlers run on one loop.

    queues: for each queue to work on, how many of its jobs may run at once.
    lease: seconds that the jobs of a dead worker wait for another. A live worker extends it by itself.
    timeout: seconds until a handler is interrupted. If it goes on, its lease is left to expire.
    shutdown_timeout: seconds that handlers may go on after stop. Then they are interrupted, and jobs
        that raise are released.
    name: shown in pgherald.jobs; by default the host's name and the process id.
    middleware: runs around every handler. The first is the outermost.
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
        middleware: Iterable[Middleware] = (),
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
        self._settings = Settings(conninfo, dict(queues), lease, timeout, shutdown_timeout, name)
        self._middleware = list(middleware)
        self._handlers: dict[str, _Handler] = {}
        self._stops: SimpleQueue[None] = SimpleQueue()  # no Event, whose lock a signal handler must not take
        self._busy = False

    def handle(self, kind: str) -> Callable[[Handler], Handler]:
        """Decorate handler(job), plain or async. Returning completes the job, with the value as its result.

        Raising fails the attempt; see also GiveUp and Release.
        """

        def register(handler: Handler) -> Handler:
            self._register(kind, handler, has_tx=False)
            return handler

        return register

    def handle_tx(self, kind: str) -> Callable[[TxHandler], TxHandler]:
        """Decorate handler(job, conn), whose transaction also completes the job, so its effects happen exactly once."""

        def register(handler: TxHandler) -> TxHandler:
            self._register(kind, handler, has_tx=True)
            return handler

        return register

    def _register(self, kind: str, handler: Callable[..., Any], has_tx: bool) -> None:
        if kind in self._handlers:
            raise ValueError(f"two handlers for the kind {kind!r}")
        self._handlers[kind] = _Handler(handler, _is_async(handler), has_tx)

    def stop(self) -> None:
        """Begin the shutdown. It may be called from any thread, and from a signal handler."""
        self._stops.put(None)

    def run(self) -> None:
        """Work until stop is called or, in the main thread, until SIGTERM or SIGINT.

        Then stop claiming, wait for the handlers and store their outcomes. It raises if it cannot start, or if at
        shutdown it had to leave jobs to their leases. In between it outlasts any outage.
        """
        with _new_loop() as loop, self._new_run(loop) as run, ExitStack() as cleanup:
            run.start()
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: self.stop()))
            self._finish(run)

    async def run_async(self) -> None:
        """Do as run does, with the async handlers on the running loop, until stop or a cancellation."""
        async with self._in_background() as finished:
            await asyncio.wait([finished])

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Do as run_async does while the block lasts, such as a web application's lifespan."""
        async with self._in_background():
            yield

    @asynccontextmanager
    async def _in_background(self) -> AsyncIterator[asyncio.Future[None]]:
        with self._new_run(asyncio.get_running_loop()) as run:
            await _in_thread(run.start)
            finished = _in_thread(lambda: self._finish(run))
            try:
                yield finished
            finally:
                if not finished.done():
                    self.stop()
                await finished

    def _finish(self, run: Run) -> None:
        self._stops.get()
        run.shut_down()

    def drain(self) -> None:
        """Work until no job of the queues could start now, those that the handlers enqueue or free included.

        It waits for no delay, back-off or rate limit. It is for tests and scripts, and may be called again.
        """
        with _new_loop() as loop, self._new_run(loop, again=True) as run:
            run.drain()

    async def drain_async(self) -> None:
        """Do as drain does, with the async handlers on the running loop."""
        with self._new_run(asyncio.get_running_loop(), again=True) as run:
            await _in_thread(run.drain)

    @contextmanager
    def _new_run(self, loop: asyncio.AbstractEventLoop, again: bool = False) -> Iterator[Run]:
        if self._busy:
            raise RuntimeError("a worker runs only once")
        if not self._handlers:
            raise RuntimeError("the worker has no handlers, and would fail every job")
        self._busy = True
        name = self._settings.name or f"{socket.gethostname()}:{os.getpid()}"
        run = Run(self._settings, name, lambda attempt: self._dispatch(attempt, loop))
        try:
            yield run
        finally:
            run.end()
            self._busy = not again

    def _dispatch(self, attempt: Attempt, loop: asyncio.AbstractEventLoop) -> str | None:
        handler = self._handlers.get(attempt.row.kind)
        if not handler:
            raise LookupError(f"the worker has no handler for the kind {attempt.row.kind!r}")
        if not handler.is_async:
            return self._call(handler, attempt, attempt.job(Job))
        job = attempt.job(AsyncJob)
        return attempt.on_loop(loop, lambda: self._call_async(handler, attempt, job))

    def _call(self, handler: _Handler, attempt: Attempt, job: Job) -> str | None:
        with self._around(job):
            if not handler.has_tx:
                return _encode_result(attempt, handler.call(job))
            attempt.transactional = True
            with attempt.pools.transaction(job.cancelled) as conn:
                result = handler.call(job, conn)
                if attempt.state != "completing":
                    job.complete(conn, result)
            attempt.state = "ended"
        return None

    async def _call_async(self, handler: _Handler, attempt: Attempt, job: AsyncJob) -> str | None:
        with self._around(job):
            if not handler.has_tx:
                return _encode_result(attempt, await handler.call(job))
            attempt.transactional = True
            async with attempt.pools.transaction_async() as conn:
                result = await handler.call(job, conn)
                if attempt.state != "completing":
                    await job.complete(conn, result)
            attempt.state = "ended"
        return None

    @contextmanager
    def _around(self, job: BaseJob) -> Iterator[None]:
        with ExitStack() as layers:
            for layer in self._middleware:
                layers.enter_context(layer.handle(job))
            yield


def _is_async(handler: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)


def _encode_result(attempt: Attempt, result: Any) -> str | None:
    return encode(BAD_RESULT, result) if attempt.state == "running" else None


def _in_thread(call: Callable[[], None]) -> asyncio.Future[None]:
    """asyncio.to_thread would take one of the application's few threads for good."""
    answer: Future[None] = Future()
    threading.Thread(target=settle, args=[answer, call], daemon=True).start()
    return asyncio.wrap_future(answer)


@contextmanager
def _new_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """The loop has a thread of its own, so that a handler which blocks it cannot keep the worker from stopping."""
    loop: Future[asyncio.AbstractEventLoop] = Future()
    ended: Future[None] = Future()

    async def stay() -> None:
        loop.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(ended)

    thread = threading.Thread(target=asyncio.run, args=[stay()], name="pgherald loop", daemon=True)
    thread.start()
    try:
        yield loop.result()
    finally:
        ended.set_result(None)
        thread.join(1)
