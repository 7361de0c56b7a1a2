"""Release links, zips, and files that are loaded apart from their folder."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.dag_files import write, write_dag
from support.waiting import until

from aioflow import Engine
from aioflow.engine.node import reloader
from aioflow.loading.loader import load_path
from aioflow.model.values import codec

both_kinds = pytest.mark.parametrize("package", ["airflow.sdk", "aioflow"])


def source(package, top, result):
    return f"from {package} import DAG, task\n{top}\nwith DAG('flow'):\n    task(lambda: {result}, task_id='t')()\n"


async def result_of(engine):
    await engine.unpause("flow")
    run = await engine.trigger("flow")
    assert await run.wait() == "success", await run.log("t")
    return await run.xcom("t")


def swap(link, target):
    link.with_name("next").symlink_to(target)
    os.replace(link.with_name("next"), link)


@both_kinds
async def test_a_swapped_link_moves_the_whole_folder(tmp_path, home, package):
    for release in ("r1", "r2"):
        write(tmp_path / release / "dags/places.py", "from pathlib import Path\nHERE = Path(__file__).resolve().parent")
        write(tmp_path / release / "dags/data.txt", release)
        top = "from places import HERE"
        write(tmp_path / release / "dags/flow.py", source(package, top, "(HERE / 'data.txt').read_text()"))
    swap(tmp_path / "current", "r1")
    async with Engine(tmp_path / "current/dags", home=home) as engine:
        assert await result_of(engine) == "r1"
        swap(tmp_path / "current", "r2")
        shutil.rmtree(tmp_path / "r1")
        await engine.reload()
        assert await result_of(engine) == "r2"


async def test_no_try_runs_the_old_releases_code_on_the_new_ones_files(tmp_path, home, monkeypatch):
    monkeypatch.setattr(reloader, "SHORTEST_PAUSE", 3600)
    for release in ("r1", "r2"):
        write(tmp_path / release / "dags/late.py", f"NAME = {release!r}")
        write(tmp_path / release / "dags/flow.py", source("airflow.sdk", "", f"[{release!r}, __import__('late').NAME]"))
    swap(tmp_path / "current", "r1")
    async with Engine(tmp_path / "current/dags", home=home) as engine:
        swap(tmp_path / "current", "r2")
        assert await result_of(engine) == ["r2", "r2"]


@both_kinds
async def test_a_zip_loads_with_its_own_packages_and_is_followed(tmp_path, home, package):
    def pack(value):
        with zipfile.ZipFile(tmp_path / "next.zip", "w") as bundle:
            bundle.writestr("flow.py", source(package, "from tools.values import VALUE", "VALUE"))
            bundle.writestr("tools/__init__.py", "")
            bundle.writestr("tools/values.py", f"VALUE = {value}")
        os.replace(tmp_path / "next.zip", tmp_path / "dags/bundle.zip")

    write(tmp_path / "dags/torn.zip", "PK")
    pack(1)
    async with Engine(tmp_path / "dags", home=home) as engine:
        assert [os.path.basename(error.file) for error in await engine.load_errors()] == ["torn.zip"]
        assert await result_of(engine) == 1
        pack(22)
        await engine.reload()
        assert await result_of(engine) == 22
    assert [dag.dag_id for dag in load_path(tmp_path / "dags/bundle.zip").dags] == ["flow"]


@both_kinds
@pytest.mark.parametrize("folder", ["dags", "stated"])
async def test_a_file_in_a_subfolder_runs_alone(tmp_path, home, package, folder, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(tmp_path / "stated"))
    write(tmp_path / folder / "shared.py", "A = 1")
    write(tmp_path / folder / "team/neighbour.py", "B = 2")
    file = write(
        tmp_path / folder / "team/flow.py", source(package, "import shared, neighbour", "shared.A + neighbour.B")
    )
    async with Engine(file, home=home) as engine:
        assert await result_of(engine) == 3


async def test_check_and_the_engine_agree(tmp_path, home):
    tops = {
        "handler": "import signal; signal.signal(signal.SIGUSR1, print)",
        "exits": "import os; os._exit(0)",
        "no": "",
    }
    for package in ("airflow.sdk", "aioflow"):
        for name, top in tops.items():
            write(
                tmp_path / f"dags/{name}_{package[:3]}.py", f"from {package} import DAG\n{top}\nDAG(__file__[-10:-3])"
            )
    command = [sys.executable, "-m", "aioflow", "check", "dags", "--json"]
    report = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    async with Engine(tmp_path / "dags", home=home) as engine:
        errors = [(error.file, error.line, error.message) for error in await engine.load_errors()]
    assert errors == [tuple(error.values()) for error in report["errors"]]
    assert {"exits_aio.py", "exits_air.py", "handler_aio.py"} <= {os.path.basename(file) for file, *_ in errors}


async def test_a_slow_broken_file_does_not_slow_the_watch(tmp_path, home, monkeypatch):
    monkeypatch.setattr(reloader, "SHORTEST_PAUSE", 0.02)
    monkeypatch.setattr(reloader, "LONGEST_PAUSE", 3600)
    (tmp_path / "dags").mkdir()
    async with Engine(tmp_path / "dags", home=home) as engine:
        write_dag(tmp_path / "dags/flow.py", top="import time; time.sleep(1); 1 / 0")
        await until(engine.load_errors)
        write_dag(tmp_path / "dags/flow.py")
        await until(lambda: engine._source.dags)


def test_stored_values_and_pickles_do_not_depend_on_the_folders_path(tmp_path):
    top = "import dataclasses, pickle\n@dataclasses.dataclass\nclass Order:\n    total: int"
    program = (
        "import sys, pickle; from aioflow.loading.loader import load_path; from aioflow.model.values import codec\n"
        "order = load_path(sys.argv[1]).dags[0].tasks[0].python_callable()\n"
        "print(codec.encode(order), pickle.dumps(order))"
    )
    files = [write(tmp_path / name / "flow.py", source("aioflow", top, "Order(5)")) for name in "ab"]
    first, second = (subprocess.check_output([sys.executable, "-c", program, file]) for file in files)
    assert first == second
    order = load_path(files[0]).dags[0].tasks[0].python_callable()
    stored_earlier = codec.encode(order).replace("flow_as_dag_file", "aioflow_dags_1a2b3c4d.flow_as_dag_file")
    assert "1a2b3c4d" in stored_earlier
    assert codec.decode(stored_earlier) == order


async def test_values_come_back_with_the_classes_of_their_own_folder(tmp_path):
    for name in ("first", "second"):
        text = f"""
            from dataclasses import dataclass
            from aioflow import DAG, publish, run_dag, task

            @dataclass
            class Order:
                {name}: int

            @task
            async def make(number):
                await publish(Order(number))
                return Order(number)

            @task
            async def collect():
                return await run_dag("child")

            with DAG("child") as child:
                make.expand(number=[7])

            with DAG("parent") as parent:
                collect()
        """
        write(tmp_path / name / "shop.py", text)
    async with (
        Engine(tmp_path / "first/shop.py", home=tmp_path / "one") as engine,
        Engine(tmp_path / "second/shop.py", home=tmp_path / "two"),
    ):
        parent, child = await engine.trigger("parent"), await engine.trigger("child")
        found = [
            *await parent.result(),
            *await child.result(),
            await child.xcom("make", map_index=0),
            (await engine.xcoms(child, "make", 0))["return_value"],
            *[value async for value in child.updates()],
        ]
        assert list(map(vars, found)) == [{"first": 7}] * 5
