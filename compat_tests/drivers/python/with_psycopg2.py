"""Ordinary work with psycopg 2, on the server that libpq's variables name."""
import datetime
import io
import select

import psycopg2
import psycopg2.errors
import psycopg2.extensions


def next_notification(conn: psycopg2.extensions.connection) -> psycopg2.extensions.Notify:
    while not conn.notifies:
        assert select.select([conn], [], [], 60)[0], "no notification"
        conn.poll()
    return conn.notifies.pop(0)


def main() -> None:
    listeners = [psycopg2.connect("") for _ in range(8)]
    for number, listener in enumerate(listeners):
        listener.autocommit = number % 2 == 0
        listener.cursor().execute("LISTEN items")
        listener.commit()

    conn = psycopg2.connect("", options="-c app.tenant=first")
    conn.set_session(isolation_level="REPEATABLE READ")
    cursor = conn.cursor()
    with conn:
        cursor.execute("CREATE TABLE item(n int, name text, added date DEFAULT '2020-02-01')")
        cursor.execute("SET TIME ZONE 'Asia/Tokyo'")
    for turn in range(10):
        with conn:
            cursor.executemany("INSERT INTO item VALUES (%s, %s)", [(turn, "é"), (turn, "日本")])
            cursor.copy_expert("COPY item(n) FROM STDIN", io.StringIO(f"{turn}\n"))
            cursor.execute("NOTIFY items, %s", [str(turn)])
        try:
            with conn:
                cursor.execute("NOTIFY items, 'rolled back'; SELECT 1/0")
        except psycopg2.errors.DivisionByZero:
            pass
        for listener in listeners:
            notification = next_notification(listener)
            assert notification.payload == str(turn) and notification.pid != listener.get_backend_pid(), notification

    held = conn.cursor("held", withhold=True)
    held.execute("SELECT name, added FROM item WHERE name = 'é'")
    conn.commit()
    assert list(held) == [("é", datetime.date(2020, 2, 1))] * 10
    held.close()
    with conn:
        large = conn.lobject(mode="wb")
        large.write(b"large" * 10000)
    with conn:
        assert conn.lobject(large.oid, "rb").read() == b"large" * 10000
        cursor.execute("SELECT count(*), current_setting('app.tenant'), current_setting('TimeZone') FROM item")
        assert cursor.fetchone() == (30, "first", "Asia/Tokyo")

    listeners[0].cursor().execute("NOTIFY items, 'own'")
    assert listeners[0].notifies[0].pid == listeners[0].get_backend_pid()
    print("psycopg2", psycopg2.__version__)


main()
