"""A pgherald worker that needs only psycopg 3: worker.py DSN QUEUE

Each job's effects and its completion are one transaction, so they happen once.
Run it under a supervisor: it exits when its connection is lost.
"""

import select
import sys
from typing import Any

import psycopg
from psycopg import sql


def handle(conn: psycopg.Connection[Any], kind: str, args: Any) -> None:
    if kind != "greet":
        raise ValueError(f"no handler for the kind {kind!r}")
    conn.execute("INSERT INTO greetings (name) VALUES (%s)", [args["name"]])


def work_one(conn: psycopg.Connection[Any], queue: str) -> bool:
    # One message, so one transaction, which needs this level whatever the database's default.
    claim = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT id, attempt, kind, args FROM pgherald.claim({}, 1)"
    results = conn.execute(sql.SQL(claim).format(queue), prepare=False)
    results.nextset()
    job = results.fetchone()
    if job is None:
        return False
    job_id, attempt, kind, args = job
    try:
        with conn.transaction():
            handle(conn, kind, args)
            conn.execute("SELECT pgherald.complete(%s, %s)", [job_id, attempt])
    except Exception as error:
        try:
            conn.execute("SELECT pgherald.fail(%s, %s, %s)", [job_id, attempt, repr(error)])
        except psycopg.Error as refusal:
            if refusal.sqlstate != "PH001":  # cancelled or taken over: no longer ours
                raise
    return True


def main(dsn: str, queue: str) -> None:
    rings: set[str] = set()
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.add_notify_handler(lambda notify: rings.add(notify.channel))
        conn.execute(sql.SQL("LISTEN {}").format(sql.Identifier(f"pgherald_jobs_{queue}")))
        while True:
            rings.clear()
            if not work_one(conn, queue) and not rings:  # a ring during the claim may be for a newer job
                select.select([conn], [], [])  # the next claim reads the ring


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2])
