"""The application's own connection or transaction, in whichever library it has one."""

import inspect
import re
from collections.abc import Awaitable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol, TypeVar

import psycopg
from psycopg.rows import tuple_row

T = TypeVar("T")
Values = Sequence[str | None]
#: Yields statements with their values and is sent the answers, so that it serves plain and async callers alike.
Exchange = Generator[tuple[str, Values], str | None, T]


class Adapter(Protocol):
    """Fits any other library. The text has the parameters $1, $2 and so on, and gives one value: text or None."""

    def fetchval(self, text: str, /, *values: str | None) -> Any: ...


class AsyncAdapter(Protocol):
    """An Adapter under asyncio. The connections and pools of asyncpg are such."""

    def fetchval(self, text: str, /, *values: str | None) -> Awaitable[Any]: ...


class _Cursors(Protocol):
    def cursor(self) -> Any: ...


class _SQLAlchemy(Protocol):
    def scalar(self, statement: Any, parameters: Any, /) -> Any: ...


#: A connection of psycopg, psycopg2 or Django, a Session or a Connection of SQLAlchemy, or an Adapter.
Database = Adapter | _Cursors | _SQLAlchemy
#: An AsyncConnection of psycopg, an AsyncSession or an AsyncConnection of SQLAlchemy, or an AsyncAdapter.
AsyncDatabase = AsyncAdapter | psycopg.AsyncConnection[Any] | _SQLAlchemy


def ask(text: str, *values: str | None) -> Exchange[str | None]:
    return (yield text, values)


def run(db: Database, exchange: Exchange[T]) -> T:
    with closing(exchange):
        try:
            statement = next(exchange)
            while True:
                try:
                    answer = _fetch(db, *statement)
                except Exception as error:
                    statement = exchange.throw(error)
                else:
                    statement = exchange.send(answer)
        except StopIteration as end:
            result: T = end.value
            return result


async def run_async(db: AsyncDatabase, exchange: Exchange[T]) -> T:
    with closing(exchange):
        try:
            statement = next(exchange)
            while True:
                try:
                    answer = await _fetch_async(db, *statement)
                except Exception as error:
                    statement = exchange.throw(error)
                else:
                    statement = exchange.send(answer)
        except StopIteration as end:
            result: T = end.value
            return result


def _fetch(db: Database, text: str, values: Values) -> Any:
    answer = _send(db, text, values)
    if not inspect.isawaitable(answer):
        return answer
    if inspect.iscoroutine(answer):
        answer.close()
    raise TypeError(f"{type(db).__name__} is for asyncio: await the function whose name ends in _async")


async def _fetch_async(db: AsyncDatabase, text: str, values: Values) -> Any:
    answer = _send(db, text, values)
    return await answer if inspect.isawaitable(answer) else answer


def _send(db: Any, text: str, values: Values) -> Any:
    """Return the statement's value or, for an async library, what gives it when awaited."""
    if isinstance(db, psycopg.AsyncConnection):
        return _send_to_async_psycopg(db, text, values)
    if hasattr(db, "fetchval"):
        return db.fetchval(text, *values)
    if hasattr(db, "scalar"):
        return db.scalar(*_for_sqlalchemy(text, values))
    if not hasattr(db, "cursor"):
        raise TypeError(f"{type(db).__name__} is no connection or session of psycopg, asyncpg, Django or SQLAlchemy")
    with db.cursor(row_factory=tuple_row) if isinstance(db, psycopg.Connection) else db.cursor() as cursor:
        cursor.execute(*_for_psycopg(text, values))
        [row] = cursor.fetchall()
    return next(iter(row.values())) if isinstance(row, Mapping) else row[0]


async def _send_to_async_psycopg(db: psycopg.AsyncConnection[Any], text: str, values: Values) -> Any:
    async with db.cursor(row_factory=tuple_row) as cursor:
        await cursor.execute(*_for_psycopg(text, values))
        [(value,)] = await cursor.fetchall()
    return value


def _for_psycopg(text: str, values: Values) -> tuple[str, dict[str, str | None]]:
    return re.sub(r"\$(\d+)", r"%(p\1)s", text), _by_name(values)


def _for_sqlalchemy(text: str, values: Values) -> tuple[Any, dict[str, str | None]]:
    import sqlalchemy  # whoever has one of its sessions has it

    return sqlalchemy.text(re.sub(r"\$(\d+)", r"(:p\1)", text)), _by_name(values)


def _by_name(values: Values) -> dict[str, str | None]:
    return {f"p{place}": value for place, value in enumerate(values, 1)}


_ROLE_WITHOUT_ACCESS = """SELECT CASE WHEN current_setting('role') = 'none' THEN NULL
    WHEN NOT has_schema_privilege('pgherald', 'USAGE') THEN current_setting('role')
    WHEN NOT has_function_privilege(to_regproc('pgherald.complete'), 'EXECUTE') THEN current_setting('role') END"""
_SET_LOCAL_ROLE = "SELECT set_config('role', $1::text, true)"


def ask_as_worker(text: str, *values: str | None) -> Exchange[str | None]:
    """Ask in a handler's transaction, as the connection's own role if it has taken one without access to the queue.

    The handler's role comes back afterwards, for deferred triggers too. An error undoes the change.
    """
    role = yield from ask(_ROLE_WITHOUT_ACCESS)
    if role:
        yield from ask(_SET_LOCAL_ROLE, None)
    answer = yield from ask(text, *values)
    if role:
        yield from ask(_SET_LOCAL_ROLE, role)
    return answer


def sql_state(error: BaseException) -> str:
    """Return Postgres's code for an error, or "". Django and SQLAlchemy wrap the driver's error in their own."""
    for layer in (error, error.__cause__):
        if state := getattr(layer, "sqlstate", None) or getattr(layer, "pgcode", None):
            return str(state)
    return ""


def refuses_data(error: BaseException) -> bool:
    """Tell whether Postgres objected to a value: a data exception, or a limit such as the depth of JSON."""
    return sql_state(error).startswith(("22", "54"))
