import os

import psycopg

import pgherald
from pgherald.otel import Tracing

with psycopg.connect(os.environ["DATABASE_URL"]) as conn:
    pgherald.Client(middleware=[Tracing()]).enqueue(conn, "reports", "render")
