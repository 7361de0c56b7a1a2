"""Fills a store quickly: the engine makes a few real rows, and SQL copies them. It works on both databases."""

import json
import os
import sqlite3
import time
from contextlib import closing, contextmanager

from aioflow.store.labels import label_keys
from aioflow.store.schema import INPUT_REQUESTS, NEVER, RUN_LABELS, RUNS, TASKS, WAITS

CUSTOMERS = 1000
SCATTERED = (
    *("runs_by_id", "runs_by_date", "runs_failed_by_date"),
    *("run_labels_by_label", "run_labels_by_date", "audit_by_dag", "audit_by_run"),
)


@contextmanager
def connected(home):
    """Gives a function that runs a statement and returns its first row. All of them are one transaction."""
    if url := os.environ.get("AIOFLOW_DATABASE"):
        import psycopg2

        connection, settings = (
            psycopg2.connect(url),
            ["SET search_path = aioflow, public", "SET maintenance_work_mem = '512MB'"],
        )
    else:
        connection = sqlite3.connect(home / "aioflow.db")
        settings = ["PRAGMA journal_mode = OFF", "PRAGMA synchronous = OFF", "PRAGMA cache_size = -1000000"]
    with closing(connection):
        cursor = connection.cursor()

        def execute(sql):
            cursor.execute(sql)
            return cursor.fetchone() if cursor.description else None

        for setting in settings:
            execute(setting)
        yield execute
        connection.commit()
        if url:
            # As autovacuum would have done while a store grew to this size.
            connection.autocommit = True
            execute("VACUUM ANALYZE")


@contextmanager
def indexed_afterwards(execute):
    """Rows come in no order of these indexes, so it is quicker to sort them once. Keys and partial indexes stay."""
    on_postgres = os.environ.get("AIOFLOW_DATABASE")
    sql = (
        "SELECT indexdef FROM pg_indexes WHERE indexname" if on_postgres else "SELECT sql FROM sqlite_master WHERE name"
    )
    definitions = [execute(f"{sql} = '{name}'")[0] for name in SCATTERED]
    for name in SCATTERED:
        execute(f"DROP INDEX {name}")
    yield
    for definition in definitions:
        execute(definition)


def _numbers(last):
    return f"WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})"


def copy(execute, table, chosen, copies, **changed):
    """Adds copies of the chosen rows. `changed` gives columns as SQL, in which `n` counts the copies from 1."""
    values = ", ".join(changed.get(column, column) for column in table.columns)
    originals = f"originals AS MATERIALIZED (SELECT * FROM {table.name} WHERE {chosen})"
    rows = f"{_numbers(copies)}, {originals} SELECT {values} FROM numbers CROSS JOIN originals"
    if copies > 0:
        execute(f"INSERT INTO {table.name} ({', '.join(table.columns)}) {rows}")


def add_history(execute, last, copies):
    """Copies the runs up to the key `last`, each copy an hour earlier."""
    (base,) = execute("SELECT max(key) FROM runs")
    shift = f"{base} + (n - 1) * {last}"
    changed = {"key": f"key + {shift}", "run_id": "'run_' || n", "logical_date": "logical_date - n * 3600"}
    copy(execute, RUNS, f"key <= {last}", copies, **changed)
    copy(execute, TASKS, f"run <= {last}", copies, run=f"run + {shift}")


def add_waits(execute, parked, copies):
    """Copies the parked run with this key as `order-1` and so on, a second apart. One in 1,000 waits for a file.

    All have the label region=eu, and each has one of `CUSTOMERS` values of the label customer.
    """
    (base,) = execute("SELECT max(key) FROM runs")
    key, earlier = f"{base} + n", f"- {copies} + n"
    changed = {"key": key, "run_id": "'order-' || n", "logical_date": f"logical_date {earlier}", "wake_at": str(NEVER)}
    copy(execute, RUNS, f"key = {parked}", copies, **changed)
    copy(execute, TASKS, f"run = {parked}", copies, run=key)
    signal = "'signal paid/order-' || n"
    what = f"CASE WHEN n % 1000 = 0 THEN 'file /in/batch-' || n || '.csv' ELSE {signal} END"
    kind = "CASE WHEN n % 1000 = 0 THEN 'file' ELSE kind END"
    copy(execute, WAITS, f"run = {parked}", copies, run=key, key=signal, what=what, kind=kind, since=f"since {earlier}")
    into = f"INSERT INTO {RUN_LABELS.name} ({', '.join(RUN_LABELS.columns)})"
    [region] = label_keys({"region": "eu"})
    execute(f"{into} SELECT key, '{region}', dag_id, logical_date FROM runs WHERE key > {base}")
    execute("CREATE TEMPORARY TABLE customers (number BIGINT PRIMARY KEY, label TEXT)")
    customers = (f"({number}, '{label_keys({'customer': str(number)})[0]}')" for number in range(CUSTOMERS))
    execute(f"INSERT INTO customers VALUES {', '.join(customers)}")
    theirs = f"FROM runs CROSS JOIN customers WHERE key > {base} AND number = key % {CUSTOMERS}"
    execute(f"{into} SELECT key, label, dag_id, logical_date {theirs}")


def add_requests(execute, asking, copies):
    """Copies the run with this key, which waits for a person, as `case-1` and so on, a second apart."""
    (base,) = execute("SELECT max(key) FROM runs")
    key, earlier = f"{base} + n", f"- {copies} + n"
    changed = {"key": key, "run_id": "'case-' || n", "logical_date": f"logical_date {earlier}", "wake_at": str(NEVER)}
    copy(execute, RUNS, f"key = {asking}", copies, **changed)
    for table in TASKS, WAITS:
        copy(execute, table, f"run = {asking}", copies, run=key)
    copy(execute, INPUT_REQUESTS, f"run = {asking}", copies, run=key, asked_at=f"asked_at {earlier}")


def add_records(execute, many):
    """`many` schedules and audit entries, a tenth as many notes, and a week of busy minutes."""
    now = int(time.time())
    spec = json.dumps(["0 6 1 1 *", "UTC", "{}", {}, False, True])
    entry = "'ops', 'admin', 'cli', 'clear', 'dag_' || (n % 1000), 'run_0', '{}', 'ops clear ' || n"
    for table, count, values in (
        ("named_schedules", many, f"'tenant-' || n, 'gate', '{spec}', {now}, {NEVER}, '[]'"),
        ("audit", many, f"n, {now - many} + n, {entry}"),
        ("notes", many // 10, f"n, '', -1, 'Seen.', 'ops', {now - many} + n, 'seen. ops'"),
        ("activity", 7 * 1440, f"({now // 60 - 10} - n) * 60, 100, 1, 10, 1, 5, 0"),
    ):
        execute(f"INSERT INTO {table} {_numbers(count)} SELECT {values} FROM numbers")
