"""The PostgreSQL dialect, on asyncpg. Its tables live in a schema of their own.

Each leader numbers its commits from a random start, since an epoch that a failover has lost may be given out again.
"""

import asyncio
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

from aioflow.exceptions import EngineStopped, InvalidRequest, MissingExtra, StoreError
from aioflow.model.support.batches import Batches
from aioflow.model.support.shielding import shielded
from aioflow.store.database import (
    Answer,
    Execute,
    NumberTooLarge,
    Query,
    Read,
    Refusal,
    Row,
    Step,
    Table,
    Upsert,
    ValueRefused,
    row_by_row,
    storable,
)
from aioflow.store.postgres_url import PostgresUrl
from aioflow.store.schema import MIGRATIONS, pending_statements

try:
    import asyncpg
except ImportError:
    raise MissingExtra('database="postgresql://..."', "postgres") from None

if TYPE_CHECKING:
    from aioflow.store.lease import LeaseElection

# A server that has gone silent is given up on after this many seconds, and the call is made again.
CALL_TIMEOUT = 120.0
_FEWEST_MERGED, _MOST_MERGED_PARAMETERS = 3, 32
_merged: dict[str, str] = {}

# What only this dialect has: the schema's version, the leader's lease, and the check on it inside each commit.
# The check has a row of its own, so that a long commit does not hold up the lease's renewal.
_FOUNDATION = """
    CREATE TABLE schema_version (version BIGINT NOT NULL);
    INSERT INTO schema_version VALUES (0);
    CREATE TABLE lease (epoch BIGINT NOT NULL, holder TEXT NOT NULL, expires TIMESTAMPTZ NOT NULL);
    INSERT INTO lease VALUES (0, '', '-infinity');
    CREATE TABLE fence (epoch BIGINT NOT NULL, commits BIGINT NOT NULL) WITH (fillfactor = 10);
    INSERT INTO fence VALUES (0, 0);
"""
# What a schema of an earlier release lacks too. A commit passes the check only if the store holds every commit that its
# leader has seen land. In a database with a publication, a table with no key takes no UPDATE without an identity.
_FENCE = """
    ALTER TABLE schema_version REPLICA IDENTITY FULL;
    ALTER TABLE lease REPLICA IDENTITY FULL;
    ALTER TABLE fence REPLICA IDENTITY FULL;
    CREATE FUNCTION fence(my_epoch BIGINT, landed BIGINT, number BIGINT) RETURNS VOID LANGUAGE plpgsql AS $$
    BEGIN
        UPDATE fence SET commits = number WHERE epoch = my_epoch AND commits >= landed AND commits < number;
        IF FOUND THEN RETURN; END IF;
        IF EXISTS (SELECT 1 FROM fence WHERE epoch = my_epoch AND commits = number) THEN RAISE 'landed'; END IF;
        IF EXISTS (SELECT 1 FROM fence WHERE epoch > my_epoch) THEN RAISE 'deposed'; END IF;
        RAISE 'behind';
    END $$;
"""

Fence = tuple[int, int, int]
Statement = tuple[str, Sequence[Row]]


class PostgresDatabase:
    # With IN, the planner may merge the values with a whole index.
    in_few = "= ANY (ARRAY({}))"
    may_block = False

    def __init__(self, url: str, lease: float) -> None:
        self._url = PostgresUrl(url)
        self.schema, self.passwords, self.where = self._url.schema, self._url.passwords, self._url.where
        self.lease = lease
        self.name = f"{self.where} (schema {self.schema})"
        self.shares_sessions = self._url.pool_mode == "transaction"
        """Whether each transaction may get another session, as behind PgBouncer. Then nothing is left in one."""
        self._keeps_statements = False
        # Not sent at start-up, where a pooler refuses them or, worse, drops them.
        self._settings = {
            "search_path": f'"{self.schema}"',
            # No JIT. asyncpg saves and restores `jit` itself, and so would make a transaction's value the session's.
            "jit_above_cost": "-1",
            # These tables go from empty to large in a second, so statistics mislead. Each query has its index.
            "enable_seqscan": "off",
            "default_transaction_isolation": "read committed",
            # A frozen leader must not keep the fence locked against its successor.
            "idle_in_transaction_session_timeout": str(int(lease * 500)),
        }
        self._pools: list[Any] = []
        self._types: dict[tuple[str, str], str] = {}
        self._upserts: dict[tuple[tuple[Table, ...], str], str] = {}
        self._unwanted: set[asyncio.Future[Any]] = set()
        self._closed = False

    async def open(self) -> Self:
        # The third connection of their pool is left for writes.
        self._urgent = Batches[Read, list[list[Row]]](self._answer, at_once=2)
        with self.explained():
            if self._url.pool_mode == "session":
                await self._check_sessions()
            connection = await self.connect()
            try:
                await self.begin(connection, with_settings=True)
                await self._check_server(connection)
                await self._migrate(connection)
                columns = await connection.fetch(
                    "SELECT table_name, column_name, udt_name FROM information_schema.columns WHERE table_schema = $1",
                    self.schema,
                )
                await connection.execute("COMMIT")
            finally:
                connection.terminate()
            self._types = {(table, column): kind for table, column, kind in columns}
            self._pools = [
                await asyncpg.create_pool(
                    min_size=0, max_size=size, init=self._plan_afresh, reset=_keep, connect=self.connect
                )
                for size in (4, 3, 1)
            ]
        return self

    async def connect(self, *_: Any, **__: Any) -> Any:
        """A connection that is ready for `begin`. Only if it has a session to itself can a statement run without."""
        cached = self._keeps_statements
        connection = await self._dial(cached)
        if not self.shares_sessions:
            # A pooler gives out a process id of its own making. Unless the URL says, its mode cannot be known.
            own = "true" if self._url.pool_mode == "session" else f"pg_backend_pid() = {connection.get_server_pid()}"
            with _dropped_on_error(connection):
                status = await connection.execute(f"SELECT {_set_config(self._settings, local=False)} WHERE {own}")
            self.shares_sessions |= status != "SELECT 1"
        self._keeps_statements = not self.shares_sessions
        if self.shares_sessions and cached:
            connection.terminate()
            return await self.connect()
        return connection

    async def begin(self, connection: Any, snapshot: bool = False, with_settings: bool = False) -> None:
        """Begin a transaction. If it fails, the caller drops the connection: a ROLLBACK could wait for ever."""
        sql = "BEGIN ISOLATION LEVEL " + ("REPEATABLE READ READ ONLY" if snapshot else "READ COMMITTED")
        if self.shares_sessions or with_settings:
            sql += f"; SELECT {_set_config(self._settings, local=True)}"
        await connection.execute(sql)

    async def _dial(self, cached: bool) -> Any:
        """asyncpg reports a stray error to the host's loop if it is cancelled while it connects, so it never is."""
        connecting = asyncio.ensure_future(
            asyncpg.connect(**self._url.arguments, command_timeout=CALL_TIMEOUT, statement_cache_size=512 * cached)
        )
        try:
            return await shielded(connecting)
        except asyncio.CancelledError:
            self._unwanted.add(connecting)
            connecting.add_done_callback(self._discard)
            raise

    def _discard(self, connecting: "asyncio.Future[Any]") -> None:
        self._unwanted.discard(connecting)
        if not connecting.cancelled() and connecting.exception() is None:
            connecting.result().terminate()

    def election(self) -> "LeaseElection":
        from aioflow.store.lease import LeaseElection

        return LeaseElection(self)

    async def write(self, steps: Sequence[Step]) -> None:
        with self.explained():
            async with self._pools[1].acquire() as connection:
                with _dropped_on_error(connection):
                    await self.commit(connection, steps)

    async def sift(self, steps: Sequence[Step]) -> list[Refusal]:
        refusals = []
        with self.explained():
            connection = await self.connect()
            try:
                await self.begin(connection)
                for step in row_by_row(steps):
                    await connection.execute("SAVEPOINT each_row")
                    try:
                        with _refusing():
                            await connection.executemany(*self._statements([step], None)[0])
                        await connection.execute("RELEASE each_row")
                    except ValueRefused as error:
                        refusals.append(Refusal(step, error))
                        await connection.execute("ROLLBACK TO each_row; RELEASE each_row")
                await connection.execute("ROLLBACK")
            finally:
                connection.terminate()
        return refusals

    async def commit(self, connection: Any, steps: Sequence[Step], fence: Fence | None = None) -> None:
        statements = self._statements(steps, fence)
        with _refusing():
            if len(statements) == 1 and len(statements[0][1]) == 1 and not self.shares_sessions:
                await connection.execute(statements[0][0], *statements[0][1][0])
                return
            await self.begin(connection)
            for sql, rows in statements:
                await connection.executemany(sql, rows)
            await connection.execute("COMMIT")

    def _statements(self, steps: Sequence[Step], fence: Fence | None) -> list[Statement]:
        """Upserts that follow each other are one statement, so that most commits are one round trip."""
        statements: list[Statement] = []
        for is_upsert, group in itertools.groupby(steps, lambda step: isinstance(step, Upsert)):
            chosen: list[Any] = list(group)
            if fence is not None or is_upsert:
                statements.append(self._combined(chosen if is_upsert else [], fence))
                fence = None
            if not is_upsert:
                statements += [(numbered(step.sql), step.rows) for step in chosen if isinstance(step, Execute)]
        return statements

    async def read(self, queries: Sequence[Query], urgent: bool = False) -> list[list[Row]]:
        """Users' reads are not batched, since one may be slow, and cancelling it should stop it."""
        if urgent:
            return await self._urgent.ask(Read(queries))
        with self.explained():
            async with self._pools[0].acquire() as connection:
                return (await self._fetch_all(connection, [Read(queries)]))[0]

    async def read_to_change(self, queries: Sequence[Query]) -> list[list[Row]]:
        return await self._urgent.ask(Read(queries, ends_if_empty=True))

    async def _answer(self, reads: list[Read]) -> list[Answer]:
        with self.explained():
            try:
                async with self._pools[1].acquire() as connection:
                    return [*await self._fetch_all(connection, reads)]
            except (NumberTooLarge, asyncpg.DataError, asyncpg.SyntaxOrAccessError):
                if len(reads) == 1:
                    raise
        # One caller's bad value or query must not fail the others.
        answers: list[Answer] = []
        for read in reads:
            try:
                answers += await self._answer([read])
            except (InvalidRequest, StoreError) as error:
                answers.append(error)
        return answers

    async def _fetch_all(self, connection: Any, reads: list[Read], snapshot: bool = True) -> list[list[list[Row]]]:
        if not self.shares_sessions and all(len(read.queries) == 1 for read in reads):
            return await _fetch_reads(connection, reads)
        with _dropped_on_error(connection):
            await self.begin(connection, snapshot)
            answers = await _fetch_reads(connection, reads)
            await connection.execute("COMMIT")
        return answers

    async def on_lease(self, sql: str, *parameters: Any) -> list[Row]:
        """On a connection of its own, since a renewal must not queue behind a burst of reads."""
        with self.explained():
            async with self._pools[2].acquire() as connection:
                with _dropped_on_error(connection):
                    return (await self._fetch_all(connection, [Read([(sql, parameters)])], snapshot=False))[0][0]

    async def aclose(self) -> None:
        self._closed = True
        # A pool that is cut off while it takes back a cancelled caller's connection reports that to the host's loop.
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(pool.close() for pool in self._pools), return_exceptions=True), 1)
        if self._pools:
            await self._urgent.finish(timeout=1)
        if self._unwanted:
            await asyncio.wait(self._unwanted, timeout=1)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError) as error:
            if self._closed:
                raise EngineStopped("The engine has stopped, and its store is closed.") from None
            raise StoreError(
                f"{self.where} failed: {str(error) or type(error).__name__}. "
                "Check that the server is up, and that the URL and its user's rights are right."
            ) from error

    async def _plan_afresh(self, connection: Any) -> None:
        """A plan that was kept from when a table was small may choose an index that now matches all of it."""
        if not self.shares_sessions:
            await connection.execute("SET plan_cache_mode = force_custom_plan")

    async def _check_sessions(self) -> None:
        """Before a setting is left in a session that other programs may get. On a busy pooler it can miss."""
        with ExitStack() as stack:
            sessions = set()
            for _ in range(2):
                connection = await self._dial(cached=False)
                stack.callback(connection.terminate)
                await connection.execute("BEGIN")
                sessions.add(await connection.fetchval("SELECT pg_backend_pid()"))
                await connection.execute("COMMIT")
        if len(sessions) == 1:
            raise StoreError(f"{self.where} shares sessions between clients. Take pool_mode=session out of the URL.")

    async def _check_server(self, connection: Any) -> None:
        encoding = connection.get_settings().server_encoding
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"{self.where} has the encoding {encoding}, which cannot hold all text. "
                "Give a database that was made with ENCODING 'UTF8'."
            )
        # Any other value is durable, and may be waiting for a replica too.
        if await connection.fetchval("SHOW synchronous_commit") == "off":
            self._settings["synchronous_commit"] = "on"

    async def _migrate(self, connection: Any) -> None:
        # Several hosts may start together.
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", f"aioflow {self.schema}")
        if not await connection.fetchval("SELECT 1 FROM pg_namespace WHERE nspname = $1", self.schema):
            await connection.execute(f'CREATE SCHEMA "{self.schema}"')
        if await connection.fetchval("SELECT current_schema()") != self.schema:
            raise StoreError(f"{self.name} cannot be used. Give the URL's user the right USAGE on that schema.")
        if not await connection.fetchval(
            "SELECT 1 FROM pg_tables WHERE schemaname = $1 AND tablename = 'schema_version'", self.schema
        ):
            await connection.execute(_FOUNDATION)
        version = await connection.fetchval("SELECT version FROM schema_version")
        words = {
            "id": "BIGINT PRIMARY KEY",
            "serial": "BIGSERIAL PRIMARY KEY",
            "clustered": "",
            "binary": "BYTEA NOT NULL DEFAULT ''",
        }
        statements = pending_statements(version, self.where, **words)
        if not await connection.fetchval("SELECT to_regprocedure('fence(bigint, bigint, bigint)') IS NOT NULL"):
            await connection.execute(_FENCE)
        if statements:
            # Text then sorts as it does in SQLite, and its indexes are faster.
            await connection.execute(re.sub(r"\bTEXT\b", 'TEXT COLLATE "C"', ";".join(statements)))
            await connection.execute("UPDATE schema_version SET version = $1", len(MIGRATIONS))

    def _combined(self, upserts: list[Upsert], fence: Fence | None) -> Statement:
        shape = tuple(upsert.table for upsert in upserts), "fence($1, $2, $3)" if fence else "1"
        sql = self._upserts.get(shape)
        if sql is None:
            numbers = itertools.count(4 if fence else 1)
            parts = [
                f"w{place} AS (INSERT INTO {table.name} ({', '.join(table.columns)}) SELECT * FROM unnest("
                + ", ".join(f"${next(numbers)}::{self._types[table.name, column]}[]" for column in table.columns)
                + f") {table.on_conflict})"
                for place, table in enumerate(shape[0])
            ]
            sql = self._upserts[shape] = f"{'WITH ' if parts else ''}{', '.join(parts)} SELECT {shape[1]}"
        parameters: list[Any] = list(fence or ())
        for table, rows in upserts:
            # One statement may not write a row twice.
            latest = dict(zip(map(itemgetter(slice(len(table.key))), rows), rows, strict=True))
            parameters += zip(*latest.values(), strict=True) if rows else [()] * len(table.columns)
        return sql, [parameters]


@lru_cache(2048)
def numbered(sql: str, prefix: str = "$") -> str:
    numbers = itertools.count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"{prefix}{next(numbers)}" if found[0] == "?" else found[0], sql)


async def _fetch_reads(connection: Any, reads: list[Read]) -> list[list[list[Row]]]:
    answers: list[list[list[Row]]] = [[[] for _ in read.queries] for read in reads]
    first: list[tuple[Query, list[Row]]] = []
    for read, answer in zip(reads, answers, strict=True):
        first += zip(read.queries[: 1 if read.ends_if_empty else None], answer, strict=False)
    await _fetch_into(connection, first)
    rest: list[tuple[Query, list[Row]]] = []
    for read, answer in zip(reads, answers, strict=True):
        if read.ends_if_empty and answer[0]:
            rest += zip(read.queries[1:], answer[1:], strict=True)
    await _fetch_into(connection, rest)
    return answers


async def _fetch_into(connection: Any, asked: list[tuple[Query, list[Row]]]) -> None:
    """Planning a lookup takes far longer than running it, so many with the same text become one statement."""
    alike: dict[str, list[tuple[list[Any], list[Row]]]] = {}
    for (text, values), rows in asked:
        # Text that the server would refuse is stored escaped, so that is what can match.
        alike.setdefault(text, []).append(
            ([storable(value) if type(value) is str else value for value in values], rows)
        )
    try:
        for text, calls in alike.items():
            is_lookup = text.startswith("SELECT") and 0 < len(calls[0][0]) <= _MOST_MERGED_PARAMETERS
            # A limit that the planner cannot see might make it choose another index.
            if len(calls) >= _FEWEST_MERGED and is_lookup and "LIMIT ?" not in text:
                columns = zip(*(values for values, _ in calls), strict=True)
                for row in await connection.fetch(await _for_each(connection, text), *columns):
                    calls[row[0] - 1][1].append(row[1:])
                continue
            sql, places = _with_arrays(text)
            for values, rows in calls:
                rows += map(tuple, await connection.fetch(sql, *[values[place] for place in places]))
    except asyncpg.DataError as error:
        if isinstance(error.__cause__, OverflowError):
            raise NumberTooLarge from None
        raise


async def _for_each(connection: Any, text: str) -> str:
    """A query that takes an array for each parameter, and begins each row with the number of the call that found it."""
    if text not in _merged:
        kinds = [kind.name for kind in (await connection.prepare(numbered(text), name="")).get_parameters()]
        arrays = ", ".join(f'${number}::"{kind}"[]' for number, kind in enumerate(kinds, 1))
        names = "".join(f"p{number}, " for number in range(1, len(kinds) + 1))
        if len(_merged) >= 512:
            _merged.clear()
        # The offset keeps the planner from turning the lookups into a join.
        _merged[text] = (
            f"SELECT given.call, found.* FROM unnest({arrays}) WITH ORDINALITY AS given ({names}call), "
            f"LATERAL (SELECT * FROM ({numbered(text, 'given.p')}) AS one OFFSET 0) AS found"
        )
    return _merged[text]


@lru_cache(512)
def _with_arrays(sql: str) -> tuple[str, list[int | slice]]:
    """A list of parameters becomes one array, so that lists of all lengths share one prepared statement.

    Gives the new text, and where each of its parameters is among the old ones.
    """
    places: list[int | slice] = []
    taken = 0

    def take(found: re.Match[str]) -> str:
        nonlocal taken
        if found[0].startswith("'"):
            return found[0]
        first, taken = taken, taken + found[0].count("?")
        places.append(first if found[0] == "?" else slice(first, taken))
        return f"${len(places)}" if found[0] == "?" else f"{'<> ALL' if found[1] else '= ANY'}(${len(places)})"

    return re.sub(r"'[^']*'|\?|\b(NOT )?IN \([?,]*\)", take, sql), places


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (asyncpg.DataError, asyncpg.IntegrityConstraintViolationError, asyncpg.ProgramLimitExceededError) as error:
        # Without the details, which quote the value.
        raise ValueRefused(error.args[0][:200]) from None


@contextmanager
def _dropped_on_error(connection: Any) -> Iterator[None]:
    """Otherwise its return to the pool waits for a server that may never answer."""
    try:
        yield
    except BaseException:
        with suppress(asyncpg.InterfaceError):
            connection.terminate()
        raise


def _set_config(settings: dict[str, str], local: bool) -> str:
    return ", ".join(f"set_config('{name}', '{value}', {local})" for name, value in settings.items())


async def _keep(connection: Any) -> None:
    """The pool's own reset would cost a round trip, and nothing here changes a connection's state."""
