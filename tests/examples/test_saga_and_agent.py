"""The saga and the agent of examples/, killed midway and started again."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from aioflow import Client

EXAMPLES = Path(__file__).parents[2] / "examples"
# The signal comes from within, or a busy machine could let the program get further first.
KILLING = """
import builtins, os, runpy, signal, sys

def print_and_die(*words, say=print, **options):
    say(*words, **options)
    if words == (moment,):
        os.kill(os.getpid(), signal.SIGKILL)

_, moment, *sys.argv = sys.argv
builtins.print = print_and_die
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def play(folder, name, *words, kill_at=None):
    """The lines that it printed, up to the one at which it got SIGKILL."""
    command = [sys.executable, *(["-c", KILLING, kill_at] if kill_at else []), EXAMPLES / name, *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == (-signal.SIGKILL if kill_at else 0), done.stderr
    return done.stdout.splitlines()


def test_a_saga_that_is_killed_in_its_work_and_in_its_undo_acts_once(tmp_path):
    for moment in ("charge card", "refund payment 2"):
        play(tmp_path, "saga.py", "lost", "Atlantis", kill_at=moment)
    assert play(tmp_path, "saga.py", "lost", "Atlantis")[-1] == "Failed at ship"
    assert play(tmp_path, "saga.py", "fine", "Oslo")[-1] == "Shipped as parcel 7"
    with closing(sqlite3.connect(tmp_path / "services.db")) as services:
        actions = [action for (action,) in services.execute("SELECT action FROM actions ORDER BY id")]
    work = ["reserve stock", "charge card"]
    assert actions == [*work, "refund payment 2", "release reservation 1", *work, "ship to Oslo"]


def test_an_agent_that_is_killed_as_it_thinks_and_as_it_waits_repeats_nothing(tmp_path):
    first = play(tmp_path, "agent.py", "t", kill_at="(the model reads 2 lines)")
    second = play(tmp_path, "agent.py", "t", kill_at="May I refund 40 EUR?")
    with Client(tmp_path / ".aioflow") as client:
        assert client.get_run("agent", "t").post("approve")
    third = play(tmp_path, "agent.py", "t")
    assert [line for line in third if not line.startswith("(")] == [
        "order 7 arrived broken",
        "May I refund 40 EUR?",
        "40 EUR has been refunded",
        "About your order: 40 EUR has been refunded.",
    ]
    assert [line for line in third if line.startswith("(")] == ["(the tool refund runs)", "(the model reads 3 lines)"]
    for finished in ("(the model reads 1 lines)", "(the tool find_order runs)"):
        assert (first + second).count(finished) == 1
