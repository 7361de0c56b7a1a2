"""The commands that list, follow and serve. The engine leads in the test's loop, and each command is its client."""

import asyncio
import json
import signal
import socket
import stat
import subprocess
import sys
from xml.etree import ElementTree

import httpx
import pytest
from support import sample_dags
from support.serving import serve_process

from aioflow import Engine


async def started(home, *arguments):
    command = (sys.executable, "-m", "aioflow", *arguments, "--home", str(home))
    return await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)


async def test_dags_runs_and_tasks_are_listed_and_shown(cli, finished):
    await finished("one", broken=True)
    await finished("two")
    dags = (await cli("dags", "--json"))["dags"]
    assert [(dag["status"], dag["last_state"]) for dag in dags] == [
        ("active", None),
        ("paused", None),
        ("active", "success"),
    ]
    assert "daily" not in await cli("dags", "--tag", "sales")
    assert "Loads 100% of orders" in await cli("dags", "orders")
    assert [run["run_id"] for run in (await cli("runs", "--state", "failed", "--json"))["runs"]] == ["one"]
    assert "1 of 2 runs" in await cli("runs", "orders", "-n", "1")
    assert (await cli("runs", "orders", "latest", "--json"))["run_id"] == "two"
    assert "transform.double[]" in await cli("tasks", "orders")
    assert "transform.double[2]" in await cli("tasks", "orders", "two")
    assert "the shop is shut" in await cli("tasks", "orders", "--state", "failed")
    assert (await cli("tasks", "orders", "two", "total", "--json"))["xcom"] == {"return_value": 6}
    assert (await cli("tasks", "orders", "two", "transform.double", "--json"))["total"] == 3
    assert "reading the shop" in await cli("logs", "orders", "latest", "extract")
    assert "Did you mean 'orders'?" in await cli("runs", "order", status=2)
    assert "Did you mean 'extract'?" in await cli("logs", "orders", "one", "extrct", status=2)


@pytest.mark.sqlite
async def test_a_missing_home_is_not_made(cli, home):
    assert "There is no home" in await cli("dags", status=2)
    assert not home.exists()


async def test_trigger_waits_and_exits_as_the_run_ends(cli, engine):
    for _ in range(2):
        assert (await cli("trigger", "orders", "--run-id", "one", "--wait", "--json"))["state"] == "success"
    assert "the shop is shut" in await cli("trigger", "orders", "--conf", '{"broken": true}', "--wait", status=1)
    assert "aioflow unpause daily" in await cli("trigger", "daily")
    assert "does not fit" in await cli("trigger", "orders", "--conf", '{"count": "x"}', status=2)


async def test_a_wait_is_listed_and_its_end_is_followed(cli, parked, home):
    run = await parked("one")
    assert "ok/one" in await cli("waits", "approval", "latest")
    assert "approved" in (await cli("tasks", "approval", "one", "pay", "--json"))["why"]
    logs = await started(home, "logs", "approval", "one", "pay", "--follow")
    events = await started(home, "events", "approval", "--follow", "--json")
    try:
        seen = [json.loads(await events.stdout.readline())]
        assert "not JSON" in await cli("send", "ok/one", "yes", status=2)
        await cli("send", "ok/one", '{"by": "ada"}')
        while (seen[-1]["task_id"], seen[-1]["state"]) != (None, "success"):
            seen.append(json.loads(await events.stdout.readline()))
    finally:
        events.terminate()
        await events.wait()
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert await logs.wait() == 0
    assert await run.xcom("approved") == {"by": "ada"}
    assert len((await cli("events", "--since", "2")).splitlines()) == len(seen) - 2


async def test_a_graph_is_drawn_three_ways(cli, finished):
    await finished("one")
    assert [line.split() for line in (await cli("graph", "orders", "one")).splitlines()] == [
        ["extract", "success", "->", "transform.double"],
        ["transform:"],
        ["double[]", "3", "success", "->", "total", "(all)"],
        ["total", "success"],
    ]
    mermaid = await cli("graph", "orders", "--format", "mermaid")
    assert '  subgraph n1["transform"]\n    n2["double#91;#93;"]\n  end\n' in mermaid
    assert 'n2 -->|"all"| n3' in mermaid
    svg = ElementTree.fromstring(await cli("graph", "orders", "one", "--format", "svg"))
    assert {"extract", "transform", "3 success", "all"} <= set(svg.itertext())


async def test_a_shell_completes_commands_and_ids(cli, finished):
    await finished("one")

    async def offered(line):
        words = {"COMP_WORDS": f"aioflow {line}", "COMP_CWORD": str(line.count(" ") + 1)}
        return (await cli(_AIOFLOW_COMPLETE="bash_complete", **words)).replace("plain,", "").split()

    assert "_AIOFLOW_COMPLETE" in await cli("completion", "zsh")
    assert await offered("tri") == ["trigger"]
    assert await offered("logs or") == await offered("pause or") == ["orders"]
    assert await offered("logs orders ") == ["latest", "one"]
    assert await offered("logs orders one t") == ["transform.double", "total"]


def test_serve_keeps_a_private_token_and_stops_cleanly_with_a_stream_open(home):
    with serve_process(sample_dags.__file__, home) as (process, link), httpx.Client(timeout=60) as client:
        url, token = link.split("?token=")
        assert url.startswith("http://127.0.0.1:")
        assert (home / "token").read_text().strip() == token
        assert stat.S_IMODE((home / "token").stat().st_mode) == 0o600
        client.get(link)
        assert client.get(f"{url}api/v2/dags/daily").json()["is_paused"]
        with client.stream("GET", f"{url}api/v2/events") as stream:
            process.send_signal(signal.SIGTERM)
            stream.read()
        assert process.wait() == 0
    with serve_process(sample_dags.__file__, home) as (_, second):
        assert second.endswith(token)


async def test_serve_unpause_undoes_no_pause_that_someone_chose(home, tmp_path):
    folder = tmp_path / "dags"
    folder.mkdir()
    source = "from aioflow import DAG\na, b, c = DAG('seen'), DAG('braked'), DAG('shy', is_paused_upon_creation=True)\n"
    (folder / "old.py").write_text(source)
    async with Engine(folder, home=home) as engine:
        assert (await engine.dags(paused=True)).total == 3
        await engine.unpause("braked")
        await engine.pause("braked")
    (folder / "new.py").write_text("from aioflow import DAG\ndag = DAG('new')\n")
    with serve_process(folder, home, "--unpause"):
        async with Engine(home=home, lead=False) as client:
            assert [dag.dag_id for dag in (await client.dags(paused=False)).items] == ["new", "seen"]
            assert [dag.dag_id for dag in (await client.dags(paused=True)).items] == ["braked", "shy"]


async def test_serve_refuses_a_port_in_use_before_it_runs_anything(cli, home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = await cli("serve", sample_dags.__file__, "--port", str(taken.getsockname()[1]), status=2)
    assert "Choose another --port" in said
    assert not home.exists()
