"""People's notes on runs and tasks, in the library and at Airflow's addresses."""

import pytest
from support.insides import count
from support.serving import api_client

from aioflow import DAG, AirflowNotFoundException, Engine, InvalidRequest, acting_as, task

RUN = "/dags/shop/dagRuns/r"


@pytest.fixture
async def engine(home):
    with DAG("shop") as dag:

        @task
        async def pack(item):
            pass

        @task
        async def ship(ti):
            ti.note = "by the task"
            raise ValueError("no van")

        pack.expand(item=[1, 2]) >> ship()
    async with Engine([dag], home=home) as engine:
        yield engine


async def test_a_note_is_written_found_and_removed_and_outlasts_a_clear_but_not_its_run(engine):
    run = await engine.trigger("shop", run_id="r")
    await run.wait()
    await engine.set_connection("db", "postgres://u:a-noted-password@host/name")
    with acting_as("Zoë", "operator"):
        await engine.set_note(run, " Used a-noted-password. ")
        await engine.set_note(run, "Ötigheim", "pack", 1)
    await run.clear()
    await run.wait()
    assert [(note.task_id, note.map_index, note.text, note.author) for note in (await engine.notes()).items] == [
        ("pack", 1, "Ötigheim", "Zoë"),
        (None, -1, "Used ***.", "Zoë"),
    ]
    assert [(await engine.notes("shop", "r", search=words)).total for words in ("ötig zoë", "noted", "")] == [1, 0, 2]
    assert [entry.details for entry in (await engine.audit()).items] == [{"task_id": "pack", "map_index": 1}, {}]
    for arguments, error in (
        (("x", "pakc"), AirflowNotFoundException),
        (("x", "pack", 2), AirflowNotFoundException),
        (("x", None, 0), InvalidRequest),
        (("x" * 1001,), InvalidRequest),
    ):
        with pytest.raises(error):
            await engine.set_note(run, *arguments)
    await engine.set_note(run, None)
    assert await count(engine, "notes") == 1
    await (await engine.trigger("shop")).wait()
    assert (await engine.prune(0)).runs == 1
    assert await count(engine, "notes") == 0
    with pytest.raises(AirflowNotFoundException):
        await engine.set_note(run, "too late")


async def test_notes_are_written_and_read_as_in_airflow_from_a_follower(engine, home):
    async with Engine(home=home, lead=False) as client, api_client(client) as api:
        made = (await api.post("/dags/shop/dagRuns", json={"dag_run_id": "r", "note": "For the audit."})).json()
        assert (made["note"], made["note_author"]) == ("For the audit.", "access token")
        await (await engine.get_run("shop", "r")).wait()
        run = (await api.patch(f"{RUN}?update_mask=note", json={"state": "success", "note": "Seen."})).json()
        assert (run["state"], run["note"]) == ("failed", "Seen.") and "no van" in run["reason"]
        for listed in ("/dags/~/dagRuns", "/dags/shop/grid"):
            assert (await api.get(listed)).json()["dag_runs"][0]["note"] == "Seen."
        run = (await api.patch(RUN, json={"note": None})).json()
        assert run["note"] == run["reason"] and run["note_written_at"] is None
        assert (await api.patch(RUN, json={})).status_code == 422

        await api.patch(f"{RUN}/taskInstances/pack", json={"note": "All."})
        [one] = (await api.patch(f"{RUN}/taskInstances/pack/1", json={"note": "One."})).json()["task_instances"]
        assert (one["state"], one["note"]) == ("success", "One.")
        await api.patch(f"{RUN}/taskInstances/ship", json={"new_state": "skipped", "note": "By rail."})
        listed = (await api.get(f"{RUN}/taskInstances?order_by=graph")).json()["task_instances"]
        assert [(one["state"], one["note"]) for one in listed] == [
            ("success", "All."),
            ("success", "One."),
            ("skipped", "By rail."),
        ]
        assert [note["task_id"] for note in (await api.get("/notes?search=RAIL")).json()["notes"]] == ["ship"]
