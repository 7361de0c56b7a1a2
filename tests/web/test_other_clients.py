"""The API as others' programs see it: Airflow's own client, and requests made up from the OpenAPI document."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
from support import sample_dags
from support.serving import BEARER, TOKEN, listening, serve_process

from aioflow.web import create_app

# Real names are mixed in, so that made-up requests get past the first look-up.
SCHEMATHESIS = """
[dictionaries]
dags = { values = ["orders"] }
runs = { values = ["one"] }
tasks = { values = ["extract", "transform.double"] }
[parameters]
"path.dag_id" = { dictionary = "dags", probability = 0.8 }
"path.dag_run_id" = { dictionary = "runs", probability = 0.8 }
"path.task_id" = { dictionary = "tasks", probability = 0.8 }
"""


async def test_airflows_client_lists_triggers_polls_and_reads(engine):
    import airflow_client.client as airflow

    def use(url):
        token = httpx.post(f"{url}/auth/token", json={"username": "any", "password": TOKEN}).json()["access_token"]
        with airflow.ApiClient(airflow.Configuration(host=url, access_token=token)) as client:
            dags, runs, tasks = airflow.DAGApi(client), airflow.DagRunApi(client), airflow.TaskInstanceApi(client)
            assert airflow.MonitorApi(client).get_health().scheduler.status == "healthy"
            assert [dag.dag_id for dag in dags.get_dags().dags] == ["approval", "daily", "orders"]
            assert dags.get_dag_details("daily").catchup
            assert dags.patch_dag("approval", airflow.DAGPatchBody(is_paused=True)).is_paused
            assert airflow.TaskApi(client).get_tasks("orders").total_entries == 3

            run = runs.trigger_dag_run("orders", airflow.TriggerDAGRunPostBody(logical_date=None, conf={"count": 4}))
            named = {"dag_id": "orders", "dag_run_id": run.dag_run_id}
            while run.state in ("queued", "running"):
                run = runs.get_dag_run(**named)
            assert run.state == "success"
            assert runs.get_dag_runs("orders", state=["success"]).total_entries == 1
            assert len(tasks.get_task_instances(**named).task_instances) == 6
            assert tasks.get_mapped_task_instance(**named, task_id="transform.double", map_index=3).state == "success"
            xcom = airflow.XComApi(client).get_xcom_entry(**named, task_id="total", xcom_key="return_value")
            assert xcom.actual_instance.value == 12
            log = tasks.get_log(**named, task_id="extract", try_number=1)
            assert log.content.actual_instance[0].event == "reading the shop"

            clear = airflow.ClearTaskInstancesBody(dag_run_id=run.dag_run_id, only_failed=False)
            assert tasks.post_clear_task_instances("orders", clear).total_entries == 6
            mark = airflow.PatchTaskInstanceBody(new_state="failed")
            tasks.patch_task_instance(**named, task_id="total", patch_task_instance_body=mark)
            assert tasks.get_task_instance(**named, task_id="total").state == "failed"
            noted = airflow.PatchTaskInstanceBody(note="Seen.")
            tasks.patch_task_instance(**named, task_id="total", patch_task_instance_body=noted, update_mask=["note"])
            assert tasks.get_task_instance(**named, task_id="total").note == "Seen."
            assert runs.patch_dag_run(**named, dag_run_patch_body=airflow.DAGRunPatchBody(note="Mine.")).note == "Mine."
            [marked] = airflow.EventLogApi(client).get_event_logs(dag_id="orders", event="mark").event_logs
            assert (marked.owner, marked.run_id) == ("access token", run.dag_run_id)
            dry = runs.clear_dag_run(**named, dag_run_clear_body=airflow.DAGRunClearBody(only_failed=True))
            assert [one.actual_instance.task_id for one in dry.actual_instance.task_instances] == ["total"]
            again = runs.clear_dag_run(**named, dag_run_clear_body=airflow.DAGRunClearBody(dry_run=False))
            assert again.actual_instance.dag_run_id == run.dag_run_id

            variables, pools = airflow.VariableApi(client), airflow.PoolApi(client)
            variables.post_variable(airflow.VariableBody(key="region", value="eu"))
            assert variables.get_variable("region").value == "eu"
            variables.delete_variable("region")
            assert variables.get_variables().total_entries == 0
            pools.post_pool(airflow.PoolBody(name="db", slots=2))
            assert pools.patch_pool("db", airflow.PoolPatchBody(slots=5)).open_slots == 5
            connection = airflow.ConnectionBody(connection_id="db", conn_type="http", password="pw-1195-lynx")
            assert airflow.ConnectionApi(client).post_connection(connection).password == "***"

    async with listening(create_app(engine, token=TOKEN)) as url:
        await asyncio.to_thread(use, url)


def test_schemathesis_finds_no_server_error(home, tmp_path):
    """AIOFLOW_FUZZ_EXAMPLES asks for a longer search. The server is a process, since it is sent made-up secrets."""
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS)
    with serve_process(sample_dags.__file__, home, AIOFLOW_TOKEN=TOKEN) as (_, url):
        httpx.post(f"{url}api/v2/dags/orders/dagRuns", json={"dag_run_id": "one"}, headers=BEARER).raise_for_status()
        examples = os.environ.get("AIOFLOW_FUZZ_EXAMPLES")
        search = ["--max-examples", examples] if examples else ["--max-examples=5", "--phases=fuzzing", "--seed=1"]
        done = subprocess.run(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run", f"{url}openapi.json", *search),
                *("--checks=not_a_server_error,response_schema_conformance,content_type_conformance", "--no-color"),
                *("--header", f"Authorization: Bearer {TOKEN}", "--suppress-health-check=all", "--request-timeout=60"),
                # These two wait for events, by design.
                *("--exclude-path=/api/v2/changes", "--exclude-path=/api/v2/events"),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    assert int(re.search(r"Tested: (\d+)", done.stdout)[1]) > 45
