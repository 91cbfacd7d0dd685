"""The async Python side of the scenarios in jobqueue/workers: work|enqueue|tail|helpers DSN [ARGUMENT]"""

import asyncio
import signal
import sys
from contextlib import asynccontextmanager, suppress

import psycopg
from common import DSN, OPTIONS, Announce, fails, say
from psycopg.rows import dict_row

import pgherald
from pgherald import testing


@asynccontextmanager
async def transact(job, roll_back=False):
    async with await psycopg.AsyncConnection.connect(DSN) as conn, conn.transaction(force_rollback=roll_back):
        if "role" in job.args:
            await conn.execute(f"SET LOCAL ROLE {job.args['role']}")
        yield conn


async def effect(conn, name, job):
    await conn.execute("INSERT INTO effects (name, attempt) VALUES (%s, %s)", [name, job.attempt])
    return job.attempt


async def record(job, conn):
    if "role" in job.args:
        await conn.execute(f"SET LOCAL ROLE {job.args['role']}")
    if job.args.get("how") == "step":
        await job.step("inner", lambda: effect(conn, job.args["name"], job))
    else:
        await effect(conn, job.args["name"], job)
    if job.args.get("how") == "await":
        await job.await_signal(job.args["name"], 3600)
    if job.args.get("wait"):
        await conn.execute("SELECT pg_advisory_xact_lock_shared(1)")
    if job.attempt <= job.args.get("failures", 0):
        raise ValueError("it's\0broken")
    return "\0" if job.args.get("how") == "bad result" else {"name": job.args["name"]}


async def linger(job):
    await job.progress({"attempt": job.attempt})
    try:
        await asyncio.Event().wait()
    finally:
        say(f"interrupted {job.id}")


async def end(job):
    if job.args["how"] == "give up":
        raise pgherald.GiveUp("no use €")
    if job.args["how"] == "release" and job.attempt == 1:
        raise pgherald.Release(0.02)
    return "\0" if job.args["how"] == "bad result" else job.key


async def echo(job):
    return job.args


async def describe(job):
    fields = {"key": job.key, "tenant": job.tenant, "meta": job.meta, "left": job.attempts_left}
    return {**fields, "created": job.created_at.timestamp(), "results": await job.results()}


async def signalled(job):
    step = await job.step("ë", lambda: "ë")
    outcome = await job.await_signal(job.args["name"], 3600)
    return [step, outcome.payload]


async def flow(job):
    async def step_a():
        async with transact(job) as conn:
            return await effect(conn, "a", job)

    async def step_b(roll_back=False):
        async with transact(job, roll_back) as conn:
            return await job.step_tx(conn, "b", lambda: effect(conn, "b", job))

    a = await job.step("a", step_a)
    await step_b(roll_back=True)
    if job.attempt == 1:
        raise ValueError("broken")
    await step_b()
    b = await step_b()
    try:
        await job.sleep("nap", 0.05)
    except pgherald.Suspended:
        await job.step("too early", step_a)
    timed_out, payload = await job.await_signal(job.args["name"], job.args["timeout"] / 1000)
    return {"a": a, "b": b, "payload": payload, "timed_out": timed_out}


async def locked(job):
    async with transact(job) as conn:
        await job.step_tx(conn, "a", lambda: 1)
        await job.sleep("nap", 1)


async def nested(job):
    async with transact(job) as conn:
        await job.step_tx(conn, "outer", lambda: job.step("inner", lambda: effect(conn, job.args["name"], job)))


async def own(job):
    async with transact(job, job.args.get("how") == "roll back") as conn:
        await job.step_tx(conn, "effect", lambda: effect(conn, job.args["name"], job))
        await job.complete(conn, job.args["name"])


def new_worker(lease=30):
    middleware = [Announce("outer"), Announce("inner")]
    worker = pgherald.Worker(DSN, {"q": 4}, lease=lease, shutdown_timeout=1, middleware=middleware)
    worker.handle_tx("record")(record)
    for handler in (linger, end, echo, describe, signalled, flow, locked, nested, own):
        worker.handle(handler.__name__)(handler)
    return worker


async def work(lease):
    await new_worker(int(lease) / 1000).run_async()


async def enqueue():
    client = pgherald.Client(middleware=[Announce("")])
    async with await psycopg.AsyncConnection.connect(DSN, row_factory=dict_row) as conn:
        for end in ["ROLLBACK", "COMMIT"]:
            print("enqueued", await client.enqueue_async(conn, "q", "k", [end, "Zoë", 2**62 + 1], **OPTIONS))
            await pgherald.publish_async(conn, "a", f"{end} é")
            await pgherald.notify_async(conn, "b", end)
            await pgherald.signal_async(conn, "é", f"{end} €")
            await conn.execute(end)


async def helpers():
    worker = new_worker()

    @worker.handle_tx("parent")
    async def parent(job, conn):
        await pgherald.enqueue_async(conn, "q", "echo", {"v": 1, "w": 2})

    async with await psycopg.AsyncConnection.connect(DSN, autocommit=True) as conn:
        await pgherald.enqueue_async(conn, "q", "parent")
        await testing.require_not_enqueued_async(conn, kind="echo")
        with fails("parent in q"):
            await testing.require_enqueued_async(conn, kind="echo")
        await testing.drain_async(conn, worker)
        job = await testing.require_enqueued_async(conn, args={"v": 1})
        assert job["result"] == {"v": 1, "w": 2}
        with fails("more than one"):
            await testing.require_enqueued_async(conn, queue="q")
        with fails("jobs match"):
            await testing.require_not_enqueued_async(conn, kind="echo")
        await pgherald.enqueue_async(conn, "q", "end", {"how": "give up"})
        with fails("no use"):
            await testing.drain_async(conn, worker)
        await testing.drain_async(conn, worker)

    assert await testing.run_async(signalled, {"name": "s"}, steps={"ë": "saved"}, signals={"s": 5}) == ["saved", 5]
    assert await testing.run_async(signalled, {"name": "s"}) == ["ë", None]


async def tail(after):
    after = int(after) if after.isdigit() else after
    try:
        async for message in pgherald.subscribe_async(DSN, 'A "b', after, on_start=lambda c: say(f"cursor {c}")):
            position, payload = message
            say(f"cursor {message.cursor}\nmessage {position} {payload[:10]} {len(payload)}")
    except pgherald.PrunedError:
        say("pruned")
    except pgherald.AheadError:
        say("ahead")


async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    with suppress(asyncio.CancelledError):
        await {"work": work, "enqueue": enqueue, "tail": tail, "helpers": helpers}[sys.argv[1]](*sys.argv[3:])


asyncio.run(main())
