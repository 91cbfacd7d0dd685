"""Jobs and resumable channels in Postgres, over the SQL functions of the schema pgherald."""

from ._channels import AheadError, Message, PrunedError, subscribe, subscribe_async
from ._database import Adapter, AsyncAdapter, AsyncDatabase, Database
from ._errors import GiveUp, Release, Suspended
from ._job import AsyncJob, BaseJob, Job, Predecessor, Signal
from ._send import (
    Client,
    JobOptions,
    JobSpec,
    Middleware,
    enqueue,
    enqueue_async,
    enqueue_many,
    enqueue_many_async,
    notify,
    notify_async,
    publish,
    publish_async,
    signal,
    signal_async,
)
from ._worker import Worker

__all__ = [
    "Adapter",
    "AheadError",
    "AsyncAdapter",
    "AsyncDatabase",
    "AsyncJob",
    "BaseJob",
    "Client",
    "Database",
    "GiveUp",
    "Job",
    "JobOptions",
    "JobSpec",
    "Message",
    "Middleware",
    "Predecessor",
    "PrunedError",
    "Release",
    "Signal",
    "Suspended",
    "Worker",
    "enqueue",
    "enqueue_async",
    "enqueue_many",
    "enqueue_many_async",
    "notify",
    "notify_async",
    "publish",
    "publish_async",
    "signal",
    "signal_async",
    "subscribe",
    "subscribe_async",
]
