"""Does the same through each library, in a transaction that rolls back and in one that commits."""

import asyncio
import logging
import os
import re
from contextlib import asynccontextmanager, suppress

import asyncpg
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

import pgherald

DSN = os.environ["DATABASE_URL"]
PLACE = "INSERT INTO orders DEFAULT VALUES RETURNING id"
CONFIRM = "UPDATE orders SET confirmed = true WHERE id = {order} RETURNING id"
TEXT = "$1 :p1 100% é'"


class Undone(Exception):
    pass


def never():
    raise AssertionError("a saved step ran again")


def exercise(name, begin):
    def send(tx):
        pgherald.enqueue(tx, "orms", name, {"order": tx.scalar(text(PLACE)), "text": TEXT})
        pgherald.enqueue(tx, "orms", name)
        pgherald.publish(tx, "orders", name)
        assert pgherald.signal(tx, name)

    with suppress(Undone), begin() as tx:
        send(tx)
        raise Undone
    with begin() as tx:
        send(tx)
    with begin() as tx:
        assert not pgherald.signal(tx, name)

    @worker.handle(name)
    def handle(job):
        with begin() as tx:
            if not job.args:
                job.complete(tx, "\0")
            job.step_tx(tx, "confirm", lambda: tx.scalar(text(CONFIRM.format(**job.args))))
            job.step_tx(tx, "confirm", never)
            job.complete(tx, job.args)
            if job.attempt == 1:
                raise Undone


async def exercise_async(name, begin):
    def value(tx, sql):
        return tx.fetchval(sql) if name == "asyncpg" else tx.scalar(text(sql))

    async def send(tx):
        await pgherald.enqueue_async(tx, "orms", name, {"order": await value(tx, PLACE), "text": TEXT})
        await pgherald.enqueue_async(tx, "orms", name)
        await pgherald.publish_async(tx, "orders", name)
        assert await pgherald.signal_async(tx, name)

    with suppress(Undone):
        async with begin() as tx:
            await send(tx)
            raise Undone
    async with begin() as tx:
        await send(tx)
    async with begin() as tx:
        assert not await pgherald.signal_async(tx, name)
        try:
            pgherald.publish(tx, "orders", "never awaited")
        except TypeError as error:
            assert "_async" in str(error)
        else:
            raise AssertionError("a plain function took an async transaction")

    @worker.handle(name)
    async def handle(job):
        async with begin() as tx:
            if not job.args:
                await job.complete(tx, "\0")
            await job.step_tx(tx, "confirm", lambda: value(tx, CONFIRM.format(**job.args)))
            await job.step_tx(tx, "confirm", never)
            await job.complete(tx, job.args)
            if job.attempt == 1:
                raise Undone


async def main():
    engine = create_engine(DSN.replace("postgres:", "postgresql+psycopg:"))
    exercise("session", sessionmaker(engine).begin)
    exercise("connection", engine.begin)
    on_asyncpg = create_async_engine(DSN.replace("postgres:", "postgresql+asyncpg:"))
    on_psycopg = create_async_engine(DSN.replace("postgres:", "postgresql+psycopg:"))
    await exercise_async("async_session", async_sessionmaker(on_asyncpg).begin)
    await exercise_async("async_connection", on_psycopg.begin)

    async with asyncpg.create_pool(DSN, min_size=0) as pool:

        @asynccontextmanager
        async def begin():
            async with pool.acquire() as conn, conn.transaction():
                yield conn

        await exercise_async("asyncpg", begin)
        await worker.drain_async()
    await on_asyncpg.dispose()
    await on_psycopg.dispose()


warnings = []
logging.getLogger("pgherald").addFilter(lambda record: warnings.append(record.getMessage()))
worker = pgherald.Worker(DSN, {"orms": 2})
asyncio.run(main())
assert all(re.search(r"attempt 1 failed: \S*(Undone|GiveUp)", line) for line in warnings), warnings
