"""A real engine on a disk that fails at each commit in turn, below SQLite."""

import errno
import os
import shutil
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
from support.servers import missing

# The run takes at least this many.
COMMITS = range(1, 6)
SERVICE = """
    import asyncio, logging, os, sys
    from pathlib import Path
    from aioflow import DAG, Engine, task
    from aioflow.sensors import SignalSensor

    def say(*words):
        os.write(1, (" ".join(words) + "\\n").encode())

    @task
    async def step(value, ti):
        say("ran", ti.task_id)
        return value + 1

    with DAG("job") as dag:
        step(SignalSensor(task_id="go", name="go").output) >> step(step(0))

    class Mechanic(logging.Handler):
        def emit(self, record):
            if "cannot commit" in record.getMessage():
                say("fault reported")
                Path(os.environ["FAULT_ENDS"]).touch()

    async def watch(events):
        async for event in events:
            if event.state == "success":
                say("finished", event.task_id or "run")

    async def main(home, known):
        logging.getLogger("aioflow").addHandler(Mechanic())
        async with Engine([dag], home=home) as engine, engine.events() as events:
            watcher = asyncio.create_task(watch(events))
            Path("armed").touch()
            run = await (engine.get_run("job", "x") if "triggered" in known else engine.trigger("job", run_id="x"))
            say("triggered")
            if "sent" not in known:
                await engine.send("go", 40)
                say("sent")
            say("result", await run.wait(), str(await run.xcom("step")), str(await run.xcom("step__2")))
        await watcher

    asyncio.run(main(sys.argv[1], sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def faulty_disk(tmp_path_factory):
    if not shutil.which("cc"):
        missing("a C compiler is needed to build the faulty disk")
    library = tmp_path_factory.mktemp("disk") / "faulty_disk.so"
    source = Path(__file__).parents[1] / "support/faulty_disk.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


def serve(folder, home, *known, **variables):
    (folder / "service.py").write_text(textwrap.dedent(SERVICE))
    (folder / "synced").mkdir(exist_ok=True)
    variables |= {"FAULT_ARMED": "armed", "FAULT_ENDS": "repaired", "SYNCED": "synced", "AIOFLOW_DATABASE": ""}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "service.py", home, *known]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout.splitlines()


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
def test_a_failing_disk_is_reported_and_work_goes_on_when_it_recovers(faulty_disk, tmp_path, commit, code):
    said = serve(tmp_path, "home", LD_PRELOAD=faulty_disk, FAULT_AT=commit, FAULT_ERRNO=code)
    assert "fault reported" in said
    assert "result success 41 2" in said
    assert set(Counter(said).values()) == {1}
    if commit == 1:
        assert said[0] == "fault reported"


@pytest.mark.parametrize("commit", COMMITS)
def test_a_power_cut_that_drops_unsynced_writes_loses_nothing_acknowledged(faulty_disk, tmp_path, commit):
    before = serve(tmp_path, "home", LD_PRELOAD=faulty_disk, FAULT_AT=commit, FAULT_ERRNO=0)
    assert "result success 41 2" not in before
    after = serve(tmp_path, "synced", *before)
    assert "result success 41 2" in after
    finished = {line.split()[1] for line in before if line.startswith("finished")}
    assert not finished.intersection(line.split()[1] for line in after if line.startswith("ran"))
