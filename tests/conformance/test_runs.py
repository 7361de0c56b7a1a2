"""Each DAG file in runs/ lies beside what Apache Airflow made of it, and goes through `aioflow run` unchanged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from aioflow import DAG, Engine, task
from aioflow.exceptions import AirflowSkipException

HERE = Path(__file__).parent


@pytest.mark.parametrize("case", sorted((HERE / "runs").glob("*.py")), ids=lambda case: case.stem)
def test_run_matches_airflow(case, home):
    want = json.loads(case.with_suffix(".json").read_text())
    options = ["--dag", want["dag_id"], "--logical-date", want["logical_date"], "--conf", json.dumps(want["conf"])]
    done = subprocess.run(
        [sys.executable, "-m", "aioflow", "run", case, *options, "--home", home, "--json"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == (want["state"] == "failed"), done.stderr
    got = json.loads(done.stdout)
    ours = {(task["task_id"], task["map_index"]): task for task in got["tasks"]}
    theirs = {(task["task_id"], task["map_index"]): task for task in want["tasks"]}
    assert ours.keys() == theirs.keys()
    for key, recorded in theirs.items():
        # As JSON, where 0 is not false and 2 is not 2.0.
        found = {field: ours[key][field] for field in recorded}
        assert json.dumps(found, sort_keys=True) == json.dumps(recorded, sort_keys=True)


async def test_every_trigger_rule_matches_airflow(home, clock):
    rows = json.loads((HERE / "trigger_rules.json").read_text())["rows"]

    @task
    async def end_as(state, ti):
        if state == "running":
            await ti.host.sleep(3600)
        if state == "skipped":
            raise AirflowSkipException
        if state != "success":
            raise ValueError(state)

    # The recording shows each verdict with all those states in place, so each is reached in order of severity.
    order = ["failed", "upstream_failed", "skipped", "success", "running"]
    with DAG("rules") as dag:
        sources = {}
        for state in order:
            for copy in range(3):
                source = sources[state, copy] = end_as.override(task_id=f"{state}{copy}", weight_rule="absolute")(state)
                source.operator.priority_weight = -order.index(state)
                if state == "upstream_failed":
                    sources["failed", 0] >> source
        for number, row in enumerate(rows):
            judged = end_as.override(task_id=f"row{number}", trigger_rule=row["rule"])("success")
            [sources[state, copy] for copy, state in enumerate(row["upstream"])] >> judged

    async with Engine([dag], home=home, clock=clock, grace=0) as engine:
        run = await engine.trigger("rules")
        await clock.advance()
        outcomes = {
            task.task_id: {"success": "run", None: "wait"}.get(task.state, task.state) for task in await run.tasks()
        }
    assert len(rows) == 715
    assert [row for number, row in enumerate(rows) if outcomes[f"row{number}"] != row["outcome"]] == []
