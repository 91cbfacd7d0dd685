"""The exceptions that decide how an attempt ends."""


class GiveUp(Exception):
    """Raise it to fail the job now, whatever attempts it has left."""


class Release(Exception):
    """Raise it to put the job back for some seconds. It keeps its place in its key, and the attempt does not count."""

    def __init__(self, delay: float = 0) -> None:
        super().__init__(f"released for {delay} s")
        self.delay = float(delay)


class Suspended(BaseException):
    """Unwinds a handler whose job now waits without a worker. The handler runs again when the wait is over.

    Like asyncio.CancelledError it is no Exception, so that `except Exception` lets it pass.
    """
