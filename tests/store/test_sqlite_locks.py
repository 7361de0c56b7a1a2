"""A SQLite store whose files are opened and closed by other code in the engine's process, which drops POSIX locks."""

import asyncio
import fcntl
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest
from support.dag_files import write
from support.embedding import program
from support.insides import set_limits
from support.programs import cli_process

from aioflow import DAG, Engine, task
from aioflow.exceptions import StoreError
from aioflow.store import sqlite
from aioflow.store.database import Execute

pytestmark = pytest.mark.sqlite

READER = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); print(*c.execute(sys.argv[2]).fetchone()); c.close()"
# Each commit gives all rows one new value, and is large enough to be checkpointed.
WRITER = """
import asyncio, pathlib, sys
from aioflow.exceptions import StoreError
from aioflow.store import sqlite
from aioflow.store.database import Execute

async def main():
    sqlite.LOCK_WAIT = 0.01
    database = await sqlite.SqliteDatabase.open(pathlib.Path(sys.argv[1]))
    try:
        for letter in "bcd":
            await database.write([Execute("UPDATE meta SET value = ? WHERE name LIKE 'row%'", [(letter * 3000,)])])
        print("wrote")
    except StoreError:
        print("kept out")
    await database.aclose()

asyncio.run(main())
"""


def python(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], text=True).strip()


def read_files(home):
    for file in home.glob("aioflow.db*"):
        if file.is_file():
            file.read_bytes()


def archiving(home):
    with DAG("archive") as dag:
        task(lambda: read_files(home), task_id="read")()
    return dag


@pytest.fixture
async def database(home):
    home.mkdir()
    opened = await sqlite.SqliteDatabase.open(home / "aioflow.db")
    await opened.write([Execute("INSERT INTO meta VALUES (?, ?)", [(f"row{n}", "a" * 3000) for n in range(300)])])
    yield opened
    await opened.aclose()


async def define(database, function):
    """Make `meddle()` in SQL call this, so that it happens in the middle of a transaction."""
    for thread in database._threads:
        await thread.call(lambda connection: connection.create_function("meddle", 0, function))


@pytest.mark.parametrize("visitor", ["sqlite3", "command", "fork", "second engine"])
async def test_runs_stay_after_a_task_has_read_the_store_s_files(home, visitor):
    file = home / "aioflow.db"
    async with Engine([archiving(home)], home=home) as engine:
        assert await (await engine.trigger("archive")).wait() == "success"
        if visitor == "command":
            await asyncio.to_thread(python, "from aioflow.cli.main import main; main()", "runs", "--home", home)
        elif visitor == "fork":
            subprocess.run([sys.executable, "-c", ""], preexec_fn=lambda: None, check=True)
        elif visitor == "second engine":
            async with Engine(home=home, lead=False):
                pass
        assert python(READER, file, "SELECT count(*) FROM runs") == "1"
        await (await engine.trigger("archive")).wait()
        assert python(READER, file, "SELECT count(*) FROM runs") == "2"
        await engine.backup(home.with_name("backup"))
    assert python(READER, home.with_name("backup") / "aioflow.db", "SELECT count(*) FROM runs") == "2"
    assert not (home / "aioflow.db-wal").exists()


async def test_no_other_process_takes_the_wal_s_index_for_abandoned(database, home):
    read_files(home)
    probe = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 128)"
    done = subprocess.run([sys.executable, "-c", probe, home / "aioflow.db-shm"], capture_output=True, text=True)
    assert "BlockingIOError" in done.stderr


async def test_a_commit_that_loses_its_lock_still_keeps_other_writers_out(database, home):
    await define(database, lambda: read_files(home) or python(WRITER, database.path))
    await database.write([Execute("INSERT INTO meta VALUES ('other', meddle())")])
    assert await database.read([("SELECT value FROM meta WHERE name = 'other'", ())]) == [[("kept out",)]]
    assert python(WRITER, database.path) == "wrote"


async def test_a_read_that_loses_its_lock_still_sees_one_snapshot(database, home):
    outcomes = []

    def meddle():
        if not outcomes:
            read_files(home)
            outcomes.append(python(WRITER, database.path))

    await define(database, meddle)
    letters = "SELECT DISTINCT substr(value, 1, 1) FROM meta"
    [*_, found] = await database.read([(f"{letters} LIMIT 1", ()), ("SELECT meddle()", ()), (letters, ())])
    assert (outcomes, found) == (["wrote"], [("d",)])


async def test_reads_commits_and_backups_go_on_while_the_files_are_read_without_end(home):
    done = threading.Event()

    def pester():
        while not done.wait(0.0001):
            os.close(os.open(home / "aioflow.db-shm", os.O_RDONLY))

    async with Engine([archiving(home)], home=home) as engine, Engine(home=home, lead=False) as client:
        pestering = asyncio.create_task(asyncio.to_thread(pester))
        try:
            for each in (engine, client) * 5:
                assert await (await each.trigger("archive")).wait() == "success"
            await engine.backup(home.with_name("backup"))
        finally:
            done.set()
            await pestering
    assert python(READER, home.with_name("backup") / "aioflow.db", "SELECT count(*) FROM runs") == "10"


async def test_an_engine_s_end_leaves_the_host_s_own_connection_its_locks(home):
    file = home / "aioflow.db"
    async with Engine(home=home):
        own = sqlite3.connect(file)
        own.execute("SELECT count(*) FROM runs").fetchall()
    with closing(own):
        python(READER, file, "SELECT count(*) FROM runs")
        assert (home / "aioflow.db-wal").exists()


async def test_no_descriptor_outlasts_a_store(tmp_path):
    counts = []
    for name in "abc":
        async with Engine(home=tmp_path / name):
            pass
        counts.append(len(os.listdir("/dev/fd")))
    assert counts[2] <= counts[0]


async def test_a_commit_waits_for_another_process_s_checkpoint(database, home, monkeypatch):
    """SQLite would let the two overlap, which its releases before 3.51.3 do not always survive."""
    set_limits(monkeypatch, lock_wait=0.01)
    with open(home / "aioflow.db-wal") as wal:
        fcntl.flock(wal, fcntl.LOCK_EX)
        with pytest.raises(StoreError, match="write lock"):
            await database.write([Execute("DELETE FROM meta")])


async def test_every_connection_syncs_through_the_drive_s_cache(database):
    for read in database.read_to_change, database.read, lambda queries: database.read(queries, urgent=True):
        assert await read([("PRAGMA fullfsync", ())]) == [[(1,)]]


async def test_a_sqlite_that_is_too_old_is_refused(home, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(StoreError, match=r"SQLite 3\.31\.1.*needs 3\.32\.0.*Upgrade"):
        await Engine(home=home).__aenter__()
    assert not (home / "aioflow.db").exists()


TRIGGERING = """
    import asyncio, logging, pathlib, sys
    from aioflow import DAG, Engine, task

    logging.disable()
    with DAG("one") as dag:
        task(lambda: 1, task_id="only")()

    async def main():
        async with Engine([dag], home=sys.argv[1]) as engine:
            print("ready")
            while not pathlib.Path("locked").exists():
                await asyncio.sleep(0.05)
            runs = await asyncio.gather(*(engine.trigger("one") for _ in range(10)))
            print(*{await run.wait() for run in runs})

    asyncio.run(main())
"""


@pytest.mark.sqlite
async def test_no_process_hears_of_a_lock_that_is_held_from_outside(home, tmp_path):
    script = write(tmp_path / "triggering.py", TRIGGERING)
    with ExitStack() as stack:
        processes = [stack.enter_context(program(script, None, home)) for _ in range(4)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
        with closing(sqlite3.connect(home / "aioflow.db", isolation_level=None, timeout=60)) as outside:
            outside.execute("BEGIN IMMEDIATE")
            (tmp_path / "locked").touch()
            # Longer than any timeout on a lock, sqlite3's own five seconds included.
            listed, _ = await asyncio.gather(cli_process(home, "runs"), asyncio.sleep(10))
            assert listed["total"] == 0
        assert [process.stdout.read() for process in processes] == ["success\n"] * 4
    assert (await cli_process(home, "runs", "--state", "success"))["total"] == 40


async def test_a_store_opens_while_another_process_is_closing_it(home, monkeypatch):
    """The last process to close a store has it alone for a moment. Here that comes just before the first lock."""
    script = "import fcntl, sys; f = open(sys.argv[1], 'r+'); fcntl.lockf(f, fcntl.LOCK_EX); print(flush=True); input()"
    acquire, tries = sqlite.SqliteLocks.acquire, []

    def contested(path, attach):
        tries.append(path)
        if len(tries) > 1:
            return acquire(path, attach)
        with subprocess.Popen(
            [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as other:
            other.stdout.readline()
            try:
                return acquire(path, attach)
            finally:
                other.communicate(b"\n")

    monkeypatch.setattr(sqlite.SqliteLocks, "acquire", contested)
    async with Engine(home=home) as engine:
        assert (await engine.runs()).total == 0
