"""The plain Python side of the scenarios in jobqueue/workers: work|enqueue|tail|helpers DSN [ARGUMENT]"""

import signal
import sys
import threading
from contextlib import contextmanager

import psycopg
from common import DSN, OPTIONS, Announce, fails, say
from psycopg.rows import dict_row

import pgherald
from pgherald import testing


@contextmanager
def transact(job, roll_back=False):
    with psycopg.connect(DSN) as conn, conn.transaction(force_rollback=roll_back):
        if "role" in job.args:
            conn.execute(f"SET LOCAL ROLE {job.args['role']}")
        yield conn


def effect(conn, name, job):
    conn.execute("INSERT INTO effects (name, attempt) VALUES (%s, %s)", [name, job.attempt])
    return job.attempt


def record(job, conn):
    if "role" in job.args:
        conn.execute(f"SET LOCAL ROLE {job.args['role']}")
    if job.args.get("how") == "step":
        job.step("inner", lambda: effect(conn, job.args["name"], job))
    else:
        effect(conn, job.args["name"], job)
    if job.args.get("how") == "await":
        job.await_signal(job.args["name"], 3600)
    if job.args.get("wait"):
        conn.execute("SELECT pg_advisory_xact_lock_shared(1)")
    if job.attempt <= job.args.get("failures", 0):
        raise ValueError("it's\0broken")
    return "\0" if job.args.get("how") == "bad result" else {"name": job.args["name"]}


def linger(job):
    job.progress({"attempt": job.attempt})
    job.cancelled.wait()
    say(f"interrupted {job.id}")
    raise InterruptedError


def end(job):
    if job.args["how"] == "give up":
        raise pgherald.GiveUp("no use €")
    if job.args["how"] == "release" and job.attempt == 1:
        raise pgherald.Release(0.02)
    return "\0" if job.args["how"] == "bad result" else job.key


def echo(job):
    return job.args


def describe(job):
    fields = {"key": job.key, "tenant": job.tenant, "meta": job.meta, "left": job.attempts_left}
    return {**fields, "created": job.created_at.timestamp(), "results": job.results()}


def signalled(job):
    step = job.step("ë", lambda: "ë")
    outcome = job.await_signal(job.args["name"], 3600)
    return [step, outcome.payload]


def flow(job):
    def step_a():
        with transact(job) as conn:
            return effect(conn, "a", job)

    def step_b(roll_back=False):
        with transact(job, roll_back) as conn:
            return job.step_tx(conn, "b", lambda: effect(conn, "b", job))

    a = job.step("a", step_a)
    step_b(roll_back=True)
    if job.attempt == 1:
        raise ValueError("broken")
    step_b()
    b = step_b()
    try:
        job.sleep("nap", 0.05)
    except pgherald.Suspended:
        job.step("too early", step_a)
    timed_out, payload = job.await_signal(job.args["name"], job.args["timeout"] / 1000)
    return {"a": a, "b": b, "payload": payload, "timed_out": timed_out}


def locked(job):
    with transact(job) as conn:
        job.step_tx(conn, "a", lambda: 1)
        job.sleep("nap", 1)


def nested(job):
    with transact(job) as conn:
        job.step_tx(conn, "outer", lambda: job.step("inner", lambda: effect(conn, job.args["name"], job)))


def own(job):
    with transact(job, job.args.get("how") == "roll back") as conn:
        job.step_tx(conn, "effect", lambda: effect(conn, job.args["name"], job))
        job.complete(conn, job.args["name"])


def new_worker(lease=30):
    middleware = [Announce("outer"), Announce("inner")]
    worker = pgherald.Worker(DSN, {"q": 4}, lease=lease, shutdown_timeout=1, middleware=middleware)
    worker.handle_tx("record")(record)
    for handler in (linger, end, echo, describe, signalled, flow, locked, nested, own):
        worker.handle(handler.__name__)(handler)
    return worker


def work(lease):
    new_worker(int(lease) / 1000).run()


def enqueue():
    client = pgherald.Client(middleware=[Announce("")])
    with psycopg.connect(DSN, row_factory=dict_row) as conn:
        for end in ["ROLLBACK", "COMMIT"]:
            print("enqueued", client.enqueue(conn, "q", "k", [end, "Zoë", 2**62 + 1], **OPTIONS))
            pgherald.publish(conn, "a", f"{end} é")
            pgherald.notify(conn, "b", end)
            pgherald.signal(conn, "é", f"{end} €")
            conn.execute(end)


def helpers():
    worker = new_worker()

    @worker.handle_tx("parent")
    def parent(job, conn):
        pgherald.enqueue(conn, "q", "echo", {"v": 1, "w": 2})

    with psycopg.connect(DSN, autocommit=True) as conn:
        pgherald.enqueue(conn, "q", "parent")
        testing.require_not_enqueued(conn, kind="echo")
        with fails("parent in q"):
            testing.require_enqueued(conn, kind="echo")
        testing.drain(conn, worker)
        job = testing.require_enqueued(conn, args={"v": 1})
        assert job["result"] == {"v": 1, "w": 2}
        with fails("more than one"):
            testing.require_enqueued(conn, queue="q")
        with fails("jobs match"):
            testing.require_not_enqueued(conn, kind="echo")
        pgherald.enqueue(conn, "q", "end", {"how": "give up"})
        with fails("no use"):
            testing.drain(conn, worker)
        testing.drain(conn, worker)

    assert testing.run(signalled, {"name": "s"}, steps={"ë": "saved"}, signals={"s": 5}) == ["saved", 5]
    assert testing.run(signalled, {"name": "s"}) == ["ë", None]


def tail(after):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    after = int(after) if after.isdigit() else after
    try:
        for message in pgherald.subscribe(DSN, 'A "b', after, on_start=lambda c: say(f"cursor {c}"), stop=stop):
            position, payload = message
            say(f"cursor {message.cursor}\nmessage {position} {payload[:10]} {len(payload)}")
    except pgherald.PrunedError:
        say("pruned")
    except pgherald.AheadError:
        say("ahead")


{"work": work, "enqueue": enqueue, "tail": tail, "helpers": helpers}[sys.argv[1]](*sys.argv[3:])
