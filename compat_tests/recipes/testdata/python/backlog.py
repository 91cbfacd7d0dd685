"""Notifications that arrive during a query must not stay in psycopg's memory."""

import gc
import os

import psycopg

import pgherald

assert (3, 2, 4) <= tuple(map(int, psycopg.__version__.split("."))) <= (3, 2, 9), psycopg.__version__
DSN = os.environ["DATABASE_URL"]
conn = psycopg.connect(DSN, autocommit=True)
# Too long for a notification to carry, so the subscriber reads each from history while more are announced.
publish = "SELECT pgherald.publish('a', repeat('x', 9000)), pg_notify('a', n::text) FROM generate_series(1, 500) n"
for message in pgherald.subscribe(DSN, "a", "latest", on_start=lambda _: conn.execute(publish)):
    if message.position == 2000:
        kept = sum(isinstance(item, psycopg.Notify) for item in gc.get_objects())
        assert kept == 0, f"{kept} notifications are kept"
        break
    if message.position % 500 == 1 and message.position < 1500:
        conn.execute(publish)
