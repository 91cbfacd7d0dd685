"""The Python side of the scenarios in jobqueue/workers: scenario.py work|enqueue|tail DSN [ARGUMENT]"""

import asyncio
import signal
import sys
import threading
from datetime import datetime, timezone

import psycopg
from psycopg.rows import dict_row

import pgherald


def work(dsn, lease):
    worker = pgherald.Worker(dsn, {"q": 4}, lease=int(lease) / 1000, shutdown_timeout=1)

    @worker.handle_tx("record")
    def record(job, conn):
        conn.execute("INSERT INTO effects (name, attempt) VALUES (%s, %s)", [job.args["name"], job.attempt])
        if job.args.get("wait"):
            conn.execute("SELECT pg_advisory_xact_lock_shared(1)")
        if job.attempt <= job.args.get("failures", 0):
            raise ValueError("it's\0broken")
        return "\0" if job.args.get("how") == "bad result" else {"name": job.args["name"]}

    @worker.handle("linger")
    def linger(job):
        job.progress({"attempt": job.attempt})
        job.cancelled.wait()
        print(f"interrupted {job.id}", flush=True)
        raise InterruptedError

    @worker.handle("end")
    def end(job):
        if job.args["how"] == "give up":
            raise pgherald.GiveUp("no use €")
        if job.args["how"] == "release" and job.attempt == 1:
            raise pgherald.Release(0.02)
        return "\0" if job.args["how"] == "bad result" else job.key

    worker.run()


def enqueue(dsn):
    run_at = datetime(2100, 1, 2, 3, 4, 5, tzinfo=timezone.utc)
    options = {"key": "é'", "priority": -1, "max_attempts": 3, "run_at": run_at, "unique_key": "u"}

    async def repeat():
        async with await psycopg.AsyncConnection.connect(dsn, row_factory=dict_row) as conn:
            return await pgherald.enqueue_async(conn, "q", "k", **options)

    with psycopg.connect(dsn) as conn:
        for end in ["ROLLBACK", "COMMIT"]:
            job_id = pgherald.enqueue(conn, "q", "k", [end], **options)
            print("enqueued", job_id)
            pgherald.publish(conn, "a", end)
            pgherald.notify(conn, "b", end)
            conn.execute(end)
    assert asyncio.run(repeat()) == job_id


def tail(dsn, after):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    try:
        after = int(after) if after.isdigit() else after
        for message in pgherald.subscribe(
            dsn, 'A "b', after, on_start=lambda c: print("cursor", c, flush=True), stop=stop
        ):
            position, payload = message
            print("cursor", message.cursor)
            print("message", position, payload[:10], len(payload), flush=True)
    except pgherald.PrunedError:
        print("pruned")
    except pgherald.AheadError:
        print("ahead")


{"work": work, "enqueue": enqueue, "tail": tail}[sys.argv[1]](*sys.argv[2:])
