"""Of several queries in one text, psycopg2 reads the last. Airflow 3 uses psycopg 3, which reads the first."""

import re
from functools import cache
from typing import Any

from aioflow.connections.statements import split_statements
from aioflow.model.host import current_dialect
from aioflow.model.support.importing import load

_GIVES_ROWS = re.compile(
    r"(?:[\s(]|--[^\n]*|/\*.*?\*/)*+"
    r"(?:SELECT|WITH|VALUES|TABLE|SHOW|EXPLAIN|(?:INSERT|UPDATE|DELETE|MERGE)\b[^;]*\bRETURNING)\b",
    re.IGNORECASE | re.DOTALL,
)


@cache
def connection_class() -> type:
    """A psycopg2 connection whose cursors read the rows that the running task's version of Airflow would."""
    base, plain = load("psycopg2.extensions:connection"), load("psycopg2.extensions:cursor")

    def cursor(conn: Any, name: str | None = None, cursor_factory: Any = None, *args: Any, **kwargs: Any) -> Any:
        kind = cursor_factory or conn.cursor_factory or plain
        if name is None and isinstance(kind, type) and current_dialect().postgres_reads_first_query:
            kind = _reading_first(kind)
        return base.cursor(conn, name, kind, *args, **kwargs)

    return type(base.__name__, (base,), {"cursor": cursor})


@cache
def _reading_first(kind: Any) -> type:
    def execute(cursor: Any, query: Any, vars: Any = None) -> None:
        first, rest = cut_after_query(query) if isinstance(query, str) and not vars else (query, "")
        if not rest:
            kind.execute(cursor, query, vars)
            return
        conn = cursor.connection
        # Sent whole, the text would be one transaction even with autocommit.
        commits = conn.autocommit and not conn.get_transaction_status()
        with load("psycopg2.extensions:connection").cursor(conn) as other:
            try:
                kind.execute(cursor, f"BEGIN; {first}" if commits else first, vars)
                other.execute(f"{rest}\n; COMMIT" if commits else rest, vars)
            except BaseException:
                if commits and not conn.closed:
                    other.execute("ROLLBACK")
                raise

    return type(kind.__name__, (kind,), {"execute": execute})


def cut_after_query(sql: str) -> tuple[str, str]:
    """The query that the text begins with, and the rest. The rest is empty if it begins with anything else."""
    if ";" in sql.strip().rstrip(";") and _GIVES_ROWS.match(sql):
        first, *others = split_statements(sql)
        # The splitter takes a backslash before a quote for an escape, and the server does not.
        if others and "\\'" not in first:
            return first, sql.partition(first)[2]
    return sql, ""
