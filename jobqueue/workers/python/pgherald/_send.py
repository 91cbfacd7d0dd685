"""What runs in the caller's transaction."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, Protocol, TypedDict

import psycopg
from typing_extensions import Unpack


class Database(Protocol):
    """A connection of psycopg, or Django's."""

    def cursor(self) -> Any: ...


class JobOptions(TypedDict, total=False):
    """The further arguments of the SQL function pgherald.enqueue."""

    key: str | None
    priority: int
    run_at: datetime | None
    max_attempts: int
    dedupe_key: str | None
    unique_key: str | None
    on_duplicate: Literal["keep", "replace", "debounce"]
    after: Sequence[int]


# The id comes as the key "id" or as the first column, whatever the connection's row factory.
_ENQUEUE = "SELECT id FROM pgherald.enqueue_many(%s::jsonb) id"


def enqueue(db: Database, queue: str, kind: str, args: Any = None, **options: Unpack[JobOptions]) -> int:
    """Add a job and return its id. The job exists only if db's transaction commits."""
    with db.cursor() as cursor:
        cursor.execute(_ENQUEUE, [_encode(queue, kind, args, options)])
        return _id_of(cursor.fetchone())


async def enqueue_async(
    db: psycopg.AsyncConnection[Any], queue: str, kind: str, args: Any = None, **options: Unpack[JobOptions]
) -> int:
    """Do as enqueue does, under asyncio."""
    cursor = await db.execute(_ENQUEUE, [_encode(queue, kind, args, options)])
    return _id_of(await cursor.fetchone())


def notify(db: Database, channel: str, payload: str = "") -> None:
    """Do as pg_notify does, without the commit lock. The payload has at most 7,999 bytes, and is not kept."""
    with db.cursor() as cursor:
        cursor.execute("SELECT pgherald.notify(%s, %s)", [channel, payload])


def publish(db: Database, channel: str, payload: str) -> None:
    """Send a message of at most 1 MiB, which is numbered and kept once db's transaction has committed."""
    with db.cursor() as cursor:
        cursor.execute("SELECT pgherald.publish(%s, %s)", [channel, payload])


def _encode(queue: str, kind: str, args: Any, options: JobOptions) -> str:
    job: dict[str, Any] = {"queue": queue, "kind": kind, "args": {} if args is None else args, **options}
    if run_at := options.get("run_at"):
        if run_at.utcoffset() is None:
            raise ValueError("run_at must have a time zone")
        job["run_at"] = run_at.isoformat()
    return json.dumps([job], allow_nan=False)


def _id_of(row: Any) -> int:
    return int(row["id"] if isinstance(row, Mapping) else row[0])
