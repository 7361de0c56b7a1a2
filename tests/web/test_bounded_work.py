"""What a page asks of the store takes no more work as the store grows."""

import sqlite3
from contextlib import closing

import pytest
from support.insides import change_store, runs_in_line, set_limits, sqlite_steps
from support.serving import api_client

from aioflow import DAG, Engine
from aioflow.operators import ApprovalOperator
from aioflow.store.schema import INPUT_REQUESTS, NEVER, NOTES, RUN_LABELS, RUNS, TASKS, WAITS

SCANS = [
    *(f"dags/{dag}/dagRuns?order_by={by}&" for dag, by in (("~", "-id"), ("desk", "-logical_date"))),
    *(f"dags/desk/dagRuns/~/hitlDetails?{how}&" for how in ("request_state=waiting", "order_by=-created_at")),
    "waits?dag_id=desk&",
]
CALLS = [
    *(f"{path}scan=start&limit=5&{query}" for path in SCANS for query in ("", "search=nowhere", "label=region=eu")),
    *(f"{SCANS[0]}scan=start&limit=5&state={state}" for state in ("success", "queued", "running", "failed")),
    *("waits?scan=start&limit=5&kind=file", "notes?scan=start&search=nowhere", "dags/desk/grid?including=0&limit=4"),
    "dags/desk/dagRuns?scan=start&limit=1&held=true&order_by=-id",
    *(f"{path}scan=named&limit=5&{query}" for path in SCANS for query in ("search=1099", "search=sign")),
    *("attention", "processes", "dags", "dags/desk/details", "dags/desk/why"),
]


def copy_first_run(home, keys):
    with closing(sqlite3.connect(home / "aioflow.db")) as store, store:
        for table in RUNS, TASKS, WAITS, INPUT_REQUESTS, RUN_LABELS, NOTES:
            changed = {
                "key" if table is RUNS else "run": ":key",
                "run_id": "'case-' || (1000 + :key)",
                "wake_at": str(NEVER),
            }
            changed |= {name: f"{name} + :key" for name in ("logical_date", "run_date", "asked_at", "at")}
            changed |= {"key": "'signal paid-' || (1000 + :key)"} if table is WAITS else {}
            values = ", ".join(changed.get(column, column) for column in table.columns)
            first = f"SELECT {values} FROM {table.name} WHERE {table.key[0]} = 1"
            sql = f"INSERT INTO {table.name} ({', '.join(table.columns)}) {first}"
            store.executemany(sql, [{"key": key} for key in keys])
        # Requests that were withdrawn, before all that wait.
        withdrawn = "SELECT run, task_id, map_index, -:key, 0, 0, 0, question, state, 0, '' FROM input_requests"
        sql = f"INSERT INTO input_requests {withdrawn} WHERE run = :key AND number = 1"
        store.executemany(sql, [{"key": key} for key in keys])


@pytest.mark.sqlite
async def test_no_call_works_harder_on_a_store_ten_times_as_large(home, monkeypatch):
    set_limits(monkeypatch, scan_slice=20, count_limit=20, likely_runs=20, findings=20)
    with DAG("desk") as dag:
        ApprovalOperator(task_id="sign", subject="Refund?")
    async with Engine([dag], home=home) as engine, engine.events(state="awaiting_input") as asked:
        await engine.set_note(await engine.trigger("desk", run_id="0", labels={"region": "eu"}), "Seen.")
        await anext(asked)
    work = []
    for keys in range(2, 100), range(100, 1000):
        copy_first_run(home, keys)
        async with Engine([dag], home=home) as engine, api_client(engine) as api:
            work.append({})
            await change_store(engine, "INSERT INTO held_runs SELECT key, dag_id FROM runs")
            for path in CALLS:
                with sqlite_steps(monkeypatch) as steps:
                    (await api.get(path)).raise_for_status()
                work[-1][path] = len(steps)
            with sqlite_steps(monkeypatch) as steps:
                assert await runs_in_line(engine, "desk", NEVER + 1) == []
            work[-1]["a line of runs"] = len(steps)
            await change_store(engine, "DELETE FROM held_runs")
    small, large = work
    assert {path: (small[path], steps) for path, steps in large.items() if steps > small[path] + 10} == {}
