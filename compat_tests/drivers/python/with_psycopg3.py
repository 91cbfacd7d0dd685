"""Ordinary work with psycopg 3, on the server that libpq's variables name."""
import datetime

import psycopg


def main() -> None:
    listeners = [psycopg.connect(autocommit=number % 2 == 0) for number in range(8)]
    for listener in listeners:
        listener.execute("LISTEN items")
        listener.commit()
    streams = [listener.notifies() for listener in listeners]

    # Both give the same names to different statements once these have run five times.
    writer, reader = psycopg.connect(), psycopg.connect(autocommit=True)
    reader.execute("CREATE TABLE item(n int, name text, added date DEFAULT '2020-02-01')")
    reader.execute("SELECT set_config('app.tenant', %s, false)", ["first"])
    for turn in range(20):
        with writer.transaction():
            writer.cursor().executemany("INSERT INTO item VALUES (%s, %s)", [(turn, "é"), (turn, "日本")])
            with writer.cursor().copy("COPY item(n) FROM STDIN") as copy:
                copy.write_row([turn])
            writer.execute("SELECT pg_notify('items', %s)", [str(turn)])
        if turn % 8 == 7:
            try:
                writer.execute("SELECT 1 / %s", [0])
            except psycopg.errors.DivisionByZero:
                writer.rollback()  # followed by DEALLOCATE ALL
        with reader.pipeline():
            total = reader.execute("SELECT count(*), max(added) FROM item WHERE n <= %s", [turn], binary=True)
            tenant = reader.execute("SELECT current_setting(%s)", ["app.tenant"])
        assert total.fetchone() == (3 * turn + 3, datetime.date(2020, 2, 1))
        assert tenant.fetchone() == ("first",)
        for stream in streams:
            assert next(stream).payload == str(turn)

    with reader.cursor("held", withhold=True) as held:
        held.execute("SELECT name FROM item WHERE name = %s", ["é"])
        assert held.fetchmany(5) + held.fetchall() == [("é",)] * 20
    print("psycopg", psycopg.__version__)


main()
