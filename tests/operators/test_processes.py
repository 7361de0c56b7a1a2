import asyncio
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.single_run import logged, run_once, summary
from support.waiting import until

from aioflow import DAG, Engine, task
from aioflow.exceptions import DagDefinitionError
from aioflow.model.process import run_process
from aioflow.operators.bash import BashOperator
from aioflow.operators.empty import EmptyOperator

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can follow a process out of its session")
# One child in the background, and one that leaves its session, its parent and its environment, and ignores SIGTERM.
TREE = """
sleep 600 & echo $! > pids
(setsid env -i /bin/sh -c 'trap "" TERM; echo $$ >> pids; echo > ready; exec /bin/sleep 600' &)
until [ -e ready ]; do sleep 0.01; done
echo planted
"""


def survivors(folder):
    pids = (folder / "pids").read_text().split()
    assert len(pids) == 2
    return [pid for pid in pids if os.path.exists(f"/proc/{pid}")]


@linux_only
async def test_what_a_command_leaves_behind_ends_with_it(tmp_path):
    argv = ["bash", "-c", "exec >/dev/null 2>&1" + TREE + "exit 3"]
    assert await run_process(argv, cwd=tmp_path, on_line=len, grace=0.05) == 3
    assert survivors(tmp_path) == []


async def test_background_work_that_holds_the_output_is_waited_for():
    lines = []
    argv = ["bash", "-c", "(while kill -0 $$ 2>/dev/null; do sleep 0.01; done; sleep 0.5; echo late) & exit 3"]
    assert (await run_process(argv, on_line=lines.append, grace=0), lines) == (3, ["late"])


@linux_only
async def test_cancelling_lets_the_command_clean_up_and_then_ends_its_tree(tmp_path):
    lines = asyncio.Queue()
    argv = ["bash", "-c", "trap 'echo cleaned; exit' TERM" + TREE + "wait"]
    running = asyncio.create_task(run_process(argv, cwd=tmp_path, on_line=lines.put_nowait, grace=600))
    assert await lines.get() == "planted"
    running.cancel()
    while await lines.get() != "cleaned":
        pass
    assert not running.done()
    running.cancel()
    await asyncio.wait([running])
    await until(lambda: not survivors(tmp_path))


@linux_only
async def test_the_tree_ends_when_the_engine_is_killed(tmp_path):
    script = f"""
import asyncio
from aioflow.model.process import run_process
asyncio.run(run_process(["bash", "-c", {TREE + "wait"!r}], on_line=print))
"""
    with subprocess.Popen([sys.executable, "-u", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as engine:
        assert engine.stdout.readline() == b"planted\n"
        assert len(survivors(tmp_path)) == 2
        engine.send_signal(signal.SIGKILL)
    await until(lambda: not survivors(tmp_path))


@linux_only
async def test_a_command_inherits_nothing_from_the_one_before_it_under_the_same_keeper(tmp_path):
    lines = []
    await run_process(["bash", "-c", "exec >/dev/null 2>&1" + TREE], cwd=tmp_path, on_line=len, grace=0)
    for _ in range(3):
        await run_process(["bash", "-c", "echo $PPID; ls /proc/$$/fd; true"], on_line=lines.append)
        with pytest.raises(FileNotFoundError):
            await run_process(["no_such_program"], on_line=len)
    assert lines == [lines[0], "0", "1", "2"] * 3
    assert os.readlink(f"/proc/{lines[0]}/cwd") == "/"
    os.kill(int(lines[0]), signal.SIGKILL)
    await until(lambda: not os.path.exists(f"/proc/{lines[0]}"))
    assert await run_process(["true"], on_line=len) == 0


async def test_a_missing_program_or_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no_such_program"):
        await run_process(["no_such_program"], on_line=len)
    with pytest.raises(FileNotFoundError, match="absent"):
        await run_process(["true"], cwd=tmp_path / "absent", on_line=len)


async def test_output_streams_and_a_cancelled_run_stops_the_command(home, tmp_path):
    with DAG("slow") as dag:
        BashOperator(task_id="slow", bash_command="echo $$ > pid; echo $((6 * 7))nd; sleep 600", cwd=tmp_path)
    async with Engine([dag], home=home) as engine:
        run = await engine.trigger("slow")
        await logged(run, "slow", "42nd")
        await run.cancel()
        assert await run.wait() == "failed"
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


async def test_awkward_commands_and_output(home):
    commands = {
        "long_line": "head -c 1000000 /dev/zero | tr '\\0' x",
        "not_utf8": "printf 'a\\377b\\r\\n'",
        "reads_stdin": "cat; echo on",
        "closed_pipe": "yes | head -1",
        "scratch": "mkdir -p a/b; pwd",
        "killed": "kill -9 $$",
    }
    with DAG("awkward") as dag:
        for name, command in commands.items():
            BashOperator(task_id=name, bash_command=command)
    run = await run_once(dag, home)
    assert not os.path.exists(run.results.pop("scratch"))
    assert run.results == {
        "long_line": "x" * 1_000_000,
        "not_utf8": "a\ufffdb",
        "reads_stdin": "on",
        "closed_pipe": "y",
        "killed": None,
    }
    assert "signal 9" in run.log


async def test_a_function_in_another_python(home):
    elsewhere = {"python": sys.executable}
    with DAG("foreign", params={"n": 2}) as dag:

        @task.external_python(**elsewhere, env_vars={"WORD": "w"})
        def describe(value: Path, params, logical_date, **context):
            import email.message
            import os

            print("said", email.message.__name__)
            text = """a
  b"""
            return [value * params["n"], os.environ["WORD"], logical_date.timezone_name, "ti" in context, text]

        @task.external_python(**elsewhere)
        def forgets_an_import():
            return Path(".")

        @task.external_python(**elsewhere, skip_on_exit_code=7)
        def skips():
            raise SystemExit(7)

        @task.branch_external_python(**elsewhere)
        async def choose():
            return "left"

        describe(21), forgets_an_import(), skips()
        choose() >> [EmptyOperator(task_id="left"), EmptyOperator(task_id="right")]
    run = await run_once(dag, home)
    assert run.results["describe"] == [42, "w", "UTC", False, "a\n  b"]
    assert [run.states[name] for name in ("skips", "left", "right")] == ["skipped", "success", "skipped"]
    assert "said email.message" in run.log
    assert f"line {forgets_an_import.function.__code__.co_firstlineno + 2}, in forgets_an_import" in run.log
    assert "import and define what it needs inside it" in run.log


def test_a_lambda_cannot_be_sent_to_another_python():
    with DAG("foreign"), pytest.raises(DagDefinitionError, match="plain function"):
        task.virtualenv(lambda: 1, task_id="t")()


async def test_a_virtual_environment_is_built_once(home, tmp_path):
    wheel = tmp_path / "answer-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("answer.py", "VALUE = 42")
        archive.writestr("answer-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n")
        archive.writestr("answer-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("answer-1.0.dist-info/RECORD", "")
    with DAG("venv", default_args={"venv_cache_path": tmp_path / "cache", "index_urls": []}) as dag:

        @task.virtualenv(requirements=[str(wheel)], system_site_packages=False)
        def isolated(logical_date):
            from importlib.util import find_spec

            import answer

            return [answer.VALUE, find_spec("jinja2"), type(logical_date).__module__]

        @task.virtualenv
        def with_our_packages():
            import jinja2

            return jinja2.__name__

        isolated(), isolated(), with_our_packages()
    async with Engine([dag], home=home) as engine:
        first, second = [await summary(await engine.trigger("venv")) for _ in range(2)]
    answer = [42, None, "datetime"]
    assert first.results == second.results == {"isolated": answer, "isolated__1": answer, "with_our_packages": "jinja2"}
    assert (first.log.count("Building"), second.log.count("Building")) == (2, 0)


async def test_a_script_too_long_for_a_command_line_and_many_commands_at_once(home):
    with DAG("many") as dag:
        BashOperator(task_id="long", bash_command="true\n" * 30_000 + "echo end")
        BashOperator.partial(task_id="each").expand(bash_command=[f"echo {n}" for n in range(100)])
    async with Engine([dag], home=home) as engine:
        run = await engine.trigger("many")
        assert await run.wait() == "success"
        assert await run.xcom("long") == "end"
        assert await run.xcom("each") == [str(n) for n in range(100)]


MANY_COMMANDS = """
import asyncio, resource
from aioflow.model.process import run_process

resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))

async def main():
    lines = []
    commands = [run_process(["echo", str(number)], on_line=lines.append) for number in range(60)]
    print(set(await asyncio.gather(*commands)), len(set(lines)))

asyncio.run(main())
"""


def test_commands_wait_when_open_files_are_scarce():
    done = subprocess.run([sys.executable, "-c", MANY_COMMANDS], capture_output=True, text=True)
    assert done.stdout == "{0} 60\n", done.stderr
