"""Jobs and resumable channels in Postgres, over the SQL functions of the schema pgherald."""

from ._channels import AheadError, Message, PrunedError, subscribe
from ._job import GiveUp, Job, Release
from ._send import JobOptions, enqueue, enqueue_async, notify, publish
from ._worker import Worker

__all__ = [
    "AheadError",
    "GiveUp",
    "Job",
    "JobOptions",
    "Message",
    "PrunedError",
    "Release",
    "Worker",
    "enqueue",
    "enqueue_async",
    "notify",
    "publish",
    "subscribe",
]
