"""What the plain and the async side of the scenarios share."""

import os
import sys
from contextlib import contextmanager
from datetime import datetime, timezone

import pgherald

RUN_AT = datetime(2100, 1, 2, 3, 4, 5, tzinfo=timezone.utc)
OPTIONS = dict(key="é'", priority=-1, max_attempts=3, run_at=RUN_AT, unique_key="u", tenant="€", if_failed="run")
DSN = sys.argv[2]


class Announce(pgherald.Middleware):
    def __init__(self, name):
        self.name = name

    @contextmanager
    def enqueue(self, jobs):
        for job in jobs:
            job["meta"] = {"by": "middleware"}
        yield

    @contextmanager
    def handle(self, job):
        say(f"{self.name} {job.id} began")
        try:
            yield
        except BaseException:
            say(f"{self.name} {job.id} threw")
            raise
        say(f"{self.name} {job.id} returned")


def say(line):
    os.write(1, f"{line}\n".encode())


@contextmanager
def fails(text):
    try:
        yield
    except AssertionError as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"nothing failed with {text}")
