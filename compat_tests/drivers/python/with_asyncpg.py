"""Ordinary work with asyncpg, on the server that libpq's variables name."""
import asyncio
import datetime

import asyncpg


async def listen() -> tuple[asyncpg.Connection, asyncio.Queue[str]]:
    conn = await asyncpg.connect()
    heard: asyncio.Queue[str] = asyncio.Queue()
    await conn.add_listener("items", lambda _conn, _pid, _channel, payload: heard.put_nowait(payload))
    return conn, heard


async def work(pool: asyncpg.Pool, number: int) -> None:
    # The pool resets each connection at its release.
    async with pool.acquire() as conn:
        assert await conn.fetchval("SHOW app.tenant") == "start"
        await conn.execute("SELECT set_config('app.tenant', $1, false)", str(number))
        async with conn.transaction(isolation="repeatable_read"):
            await conn.executemany("INSERT INTO item VALUES ($1, $2)", [(number, "small"), (number, "large")])
            await conn.copy_records_to_table("item", columns=["n"], records=[(number,)])
            rows = [row["added"] async for row in conn.cursor("SELECT * FROM item WHERE n = $1", number, prefetch=2)]
            assert rows == [datetime.date(2020, 2, 1)] * 3
        await conn.execute("SELECT pg_notify('items', current_setting('app.tenant'))")


async def main() -> None:
    listeners = [await listen() for _ in range(8)]
    conn = await asyncpg.connect()
    await conn.execute("CREATE TYPE size AS ENUM ('small', 'large');"
                       "CREATE TABLE item(n int, size size, added date DEFAULT '2020-02-01')")
    async with asyncpg.create_pool(min_size=8, max_size=8, server_settings={"app.tenant": "start"}) as pool:
        await asyncio.gather(*(work(pool, number) for number in range(40)))
    orders = [[int(await heard.get()) for _ in range(40)] for _, heard in listeners]
    assert sorted(orders[0]) == list(range(40)) and all(order == orders[0] for order in orders), orders

    # It prepares anew when told that the result type has changed.
    assert len(await conn.fetchrow("SELECT * FROM item")) == 3
    await conn.execute("ALTER TABLE item ADD COLUMN more text")
    assert len(await conn.fetchrow("SELECT * FROM item")) == 4

    try:
        await conn.execute("SELECT pg_sleep(600)", timeout=0.5)
        raise AssertionError("the query was not cancelled")
    except asyncio.TimeoutError:
        assert await conn.fetchval("SELECT count(*) FROM item") == 120
    print("asyncpg", asyncpg.__version__)


asyncio.run(asyncio.wait_for(main(), 120))
