"""What a handler gets, and what it may raise."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True, eq=False)
class Job:
    """One attempt at a job."""

    id: int
    attempt: int  # starts at 1 and rises with every claim
    kind: str
    args: Any
    key: str | None
    priority: int
    max_attempts: int
    created_at: datetime
    queue: str
    #: Set when the job is cancelled, its lease is lost, its timeout has passed, or shutdown will wait no longer.
    #: A thread cannot be interrupted, so a long handler should look, and raise.
    cancelled: threading.Event = field(default_factory=threading.Event, repr=False)
    _report: Callable[["Job", Any], None] | None = field(default=None, repr=False)  # None in a Job that a test has made

    def progress(self, value: Any) -> None:
        """Store JSON that pgherald.jobs shows at once, outside the handler's transaction."""
        if self._report:
            self._report(self, value)


class GiveUp(Exception):
    """Raise it to fail the job now, whatever attempts it has left."""


class Release(Exception):
    """Raise it to put the job back for some seconds. It keeps its place in its key, and the attempt does not count."""

    def __init__(self, delay: float = 0) -> None:
        super().__init__(f"released for {delay} s")
        self.delay = float(delay)
