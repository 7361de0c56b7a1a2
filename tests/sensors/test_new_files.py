"""`NewFiles`: exactly one run for each file that has finished arriving."""

import asyncio
import os
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta

import fsspec
import pytest
from support.waiting import until

from aioflow import DAG, DagDefinitionError, Engine, InvalidRequest, Param, task
from aioflow.sensors import NewFiles

pytestmark = pytest.mark.anyio
DAY = timedelta(days=1)


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def importing(schedule, **options):
    loaded = []
    with DAG("import", schedule=schedule, **options) as dag:

        @task
        async def load(params):
            loaded.append(os.path.basename(params["path"]))

        load()
    return dag, loaded


async def test_each_file_counts_once_across_restarts_pauses_and_pruning(home, clock, inbox):
    dag, loaded = importing(NewFiles(inbox / "*.csv"), max_active_runs=1)
    for name in "b.csv", "a.csv", ".hidden.csv", "other.txt":
        (inbox / name).write_text("1")
    (inbox / "folder.csv").mkdir()
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(60)
        assert loaded == ["a.csv", "b.csv"]
        assert (await engine.runs()).items[0].conf == {"path": str(inbox / "b.csv")}
        await engine.pause("import")
        (inbox / "paused.csv").write_text("1")
        await clock.advance(60)
        assert (await engine.runs()).total == 2
        await engine.unpause("import")
        await clock.advance(60)
        assert (await engine.prune(timedelta(seconds=1))).runs == 2
    (inbox / "down.csv").write_text("1")
    (inbox / "b.csv").write_text("replaced")
    async with Engine([dag], home=home, clock=clock):
        await clock.advance(60)
        (inbox / "a.csv").write_text("replaced")
        await clock.advance(60)
    assert loaded == ["a.csv", "b.csv", "paused.csv", "b.csv", "down.csv", "a.csv"]


async def test_a_respelt_pattern_or_a_moved_program_repeats_nothing(home, clock, tmp_path, monkeypatch):
    (tmp_path / "old" / "in").mkdir(parents=True)
    (tmp_path / "old" / "in" / "a.csv").write_text("1")

    async def runs_after(folder, pattern):
        monkeypatch.chdir(tmp_path / folder)
        async with Engine([importing(NewFiles(pattern))[0]], home=home, clock=clock) as engine:
            await clock.advance(5)
            return (await engine.runs()).total

    assert await runs_after("old", "in/*.csv") == 1
    assert await runs_after("old", "./in/*.csv") == 1
    (tmp_path / "old").rename(tmp_path / "new")
    assert await runs_after("new", "./in/*.csv") == 1
    assert await runs_after(".", tmp_path / "new" / "*" / "*.csv") == 1


async def test_a_file_waits_while_it_grows_or_is_open_and_needs_no_listing(home, clock, inbox):
    dag, loaded = importing(NewFiles(inbox / "*", settle=5, poke_interval=DAY))
    async with Engine([dag], home=home, clock=clock):
        await clock.advance(1)
        with (inbox / "open").open("w") as writer:
            writer.write("half")
            writer.flush()
            for size in range(5):
                (inbox / "growing").write_text("x" * size)
                await clock.advance(3)
            assert loaded == []
            await clock.advance(60)
            assert loaded == ["growing"]
        await clock.advance(60)
        assert loaded == ["growing", "open"]


async def test_a_folder_that_comes_and_goes_repeats_nothing_until_its_files_are_long_gone(home, clock, tmp_path):
    folder, away = tmp_path / "share", tmp_path / "away"
    dag, loaded = importing(NewFiles(folder / "**/*.csv", poke_interval=DAY))
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(1)
        assert "last look failed with FileNotFoundError" in await engine.explain("import")
        [warning] = (await engine.health()).warnings
        assert "DAG 'import' gets no new files" in warning
        (folder / "deep").mkdir(parents=True)
        (folder / "deep/a.csv").write_text("1")
        for days_away, runs in (20, 1), (20, 1), (40, 2):
            await clock.advance(3 * DAY)
            (folder / "deep").rename(away)
            await clock.advance(days_away * DAY)
            away.rename(folder / "deep")
            await clock.advance(3 * DAY)
            assert loaded == ["a.csv"] * runs
        assert "failed" not in await engine.explain("import")
        assert (await engine.health()).warnings == ()


async def test_dates_params_and_odd_names(home, clock, inbox):
    start = datetime.fromtimestamp(clock.now() + 100, UTC)
    params = {"path": Param(type="string", pattern="good$")}
    dag, loaded = importing(
        NewFiles(inbox / "*"), start_date=start, end_date=start + timedelta(seconds=100), params=params
    )
    odd = os.fsdecode(b"\xff\n{{ good")
    for name in odd, "bad":
        (inbox / name).write_text("1")
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(99)
        assert (await engine.runs()).total == 0
        await clock.advance(200)
        (inbox / "late good").write_text("1")
        await clock.advance(100)
        assert loaded == [odd]
        assert [run.state for run in (await engine.runs()).items] == ["success", "failed"]
        assert "takes no more files" in await engine.explain("import")


async def test_a_url_is_listed_through_fsspec(home, clock):
    system, folder = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    dag, loaded = importing(NewFiles(f"{folder}/*.csv"))
    system.pipe({f"{folder}/{name}": b"1" for name in ("a.csv", ".part.csv", "b.txt")})
    for _ in range(2):
        async with Engine([dag], home=home, clock=clock) as engine:
            await clock.advance(60)
            assert [run.conf for run in (await engine.runs()).items] == [{"path": f"{folder}/a.csv"}]
    async with Engine([dag], home=home, clock=clock):
        await clock.advance(60)
        system.pipe({f"{folder}/a.csv": b"22", f"{folder}/c.csv": b"1"})
        await clock.advance(60)
    assert loaded == ["a.csv", "a.csv", "c.csv"]


@pytest.mark.parametrize(
    ("pattern", "options", "words"),
    [
        ("inbox/", {}, "a pattern of files"),
        ("{{ ds }}/*", {}, "no template"),
        ("inbox/*", {"settle": -1}, "settle must be"),
        ("inbox/*", {"conn_id": "a"}, "no use for that"),
        ("sftp://ann:secret@files.test/*", {}, "cannot have a password"),
        ("s3://*/a", {}, "no wildcard"),
    ],
)
def test_mistakes_are_refused(pattern, options, words):
    with pytest.raises(DagDefinitionError, match=words):
        NewFiles(pattern, **options)


PROGRAM = """
import asyncio, os, signal, sys
from aioflow import DAG, Engine, task
from aioflow.sensors import NewFiles

with DAG("import", schedule=NewFiles(sys.argv[2], settle=0)) as dag:
    @task
    async def die():
        os.kill(os.getpid(), signal.SIGKILL)
    die()

async def main():
    async with Engine([dag], home=sys.argv[1]) as engine:
        await engine.stopped()

asyncio.run(main())
"""


async def test_a_kill_in_the_middle_of_many_files_loses_and_repeats_none(home, inbox):
    paths = [str(inbox / f"{number:04}") for number in range(1500)]

    def deliver(some):
        for path in some:
            (inbox / ".part").touch()
            (inbox / ".part").rename(path)

    deliver(paths[:1000])
    pattern = str(inbox / "*")
    environment = os.environ | {"AIOFLOW_LEASE": "1"}
    command = [sys.executable, "-c", PROGRAM, str(home), pattern]
    assert (await asyncio.to_thread(subprocess.run, command, env=environment, timeout=300)).returncode == -9
    async with Engine(home=home, lead=False) as client:
        assert 0 < (await client.runs()).total < 1000
    dag, loaded = importing(NewFiles(pattern, settle=0))
    async with Engine([dag], home=home) as engine:
        deliver(paths[1000:])
        await until(lambda: "1499" in loaded)

        async def all_are_made():
            return (await engine.runs(limit=0)).total >= len(paths)

        await until(all_are_made)
        assert sorted(run.conf["path"] for run in (await engine.runs(limit=2000)).items) == paths


@pytest.mark.parametrize("scheme", ["", "file://"])
async def test_unpausing_counts_the_files_and_leaves_out_those_before_the_cut_over(home, clock, inbox, scheme):
    def put(name, year):
        (inbox / name).write_text("1")
        os.utime(inbox / name, (datetime(year, 1, 1, tzinfo=UTC).timestamp(),) * 2)

    dag, loaded = importing(NewFiles(f"{scheme}{inbox}/*"), is_paused_upon_creation=True)
    put("old", 2020)
    put("new", 2024)
    async with Engine([dag], home=home, clock=clock) as engine:
        assert (await engine.unpause("import", dry_run=True)).runs == 2
    async with Engine(home=home, clock=clock) as engine:
        with pytest.raises(InvalidRequest, match="not loaded"):
            await engine.unpause("import", since="2022-01-01")
    async with Engine([dag], home=home, clock=clock) as engine:
        assert (await engine.unpause("import", since="2022-01-01")).runs == 1
        put("old but late", 2020)
        await clock.advance(60)
        assert (await engine.unpause("import")).runs == 0
    assert sorted(loaded) == ["new", "old but late"]


async def test_a_cut_over_is_refused_while_the_files_cannot_be_listed(home, clock, inbox):
    dag, _ = importing(NewFiles(inbox / "unmounted/*"), is_paused_upon_creation=True)
    async with Engine([dag], home=home, clock=clock) as engine:
        with pytest.raises(InvalidRequest, match="cannot be listed"):
            await engine.unpause("import", since="now")
        assert (await engine.unpause("import")).runs is None
