"""Prints each workload beside the floor and the peers, measured in the same run: run.py [SUITE ...].

Every figure comes from a process of its own. `uv` installs each peer in an environment of its own, unless
PEER_PYTHON names an interpreter that has them all.
"""

import json
import os
import platform
import sqlite3
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROUNDS = 5
PEERS = {"unhinged": "peers/unhinged_peer.py", "DBOS": "peers/dbos_peer.py"}
PEER_PYTHON = os.environ.get("PEER_PYTHON")
PEER_RUNNER = [PEER_PYTHON] if PEER_PYTHON else [sys.executable, "-m", "uv", "run", "--quiet", "--no-project"]
SIZES = {"chain": 1000, "fan": 5000, "runs": 1000}
SHAPES = ("fan", "mapped", "layers", "tree", "fan_watched", "fan_threads", "fan_processes")
OTHER_SUITES = (
    "sensors",
    "airflow_files",
    "scheduling",
    "embedding",
    "web",
    "features",
    "postgres",
    "dask_runner",
    "tenants",
    "steps",
    "targets",
    "processes",
)


def measure(script, *arguments):
    runner = PEER_RUNNER if "peers/" in script else [sys.executable]
    done = subprocess.run([*runner, HERE / script, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def medians(jobs, figure="per_s", rounds=ROUNDS):
    """The jobs take turns, so that a slow spell of the machine falls on all of them."""
    samples = [[measure(*job)[figure] for job in jobs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def row(*cells):
    print("| " + " | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells) + " |", flush=True)


def heading(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def throughput():
    heading("Workload", "aioflow", "Floor", "Share", *PEERS, "Cost each at 10 times the size")
    for name, n in SIZES.items():
        jobs = [("throughput.py", name, n), ("floor.py", name, n), ("throughput.py", name, n * 10)]
        ours, floor, larger = medians(jobs, rounds=11)
        peers = medians([(script, name, n) for script in PEERS.values()], rounds=3)
        beside = [f"{peer:,} ({ours / peer:.1f}x)" for peer in peers]
        row(f"{name}, {n:,}", ours, floor, f"{ours / floor:.0%}", *beside, f"{ours / larger:.2f}x")
    heading("Workload", "Tasks a second", "Cost each at 10 times the size")
    sized = [*((shape, 5000) for shape in SHAPES), ("chain_pipelined", 1000)]
    rates = medians([("throughput.py", name, size) for name, n in sized for size in (n, n * 10)])
    for (name, n), ours, larger in zip(sized, rates[::2], rates[1::2], strict=True):
        row(f"{name}, {n:,}", ours, f"{ours / larger:.2f}x")
    heading("Workload", "Figures")
    for name in ("latency", "load_file", "run_command"):
        show("throughput.py", name)


def show(script, name, *size):
    figures = measure(script, name, *size)
    figures.pop("workload", None)
    row(name, ", ".join(f"{key} {value}" for key, value in figures.items()))


def suite(name):
    if name in ("features", "targets", "processes"):
        print(flush=True)
        subprocess.run([sys.executable, HERE / f"{name}.py"], check=True)
        return
    heading(name, "Figures")
    for workload in measure(f"{name}.py", "--list"):
        show(f"{name}.py", workload)


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["throughput"]
    if unknown := set(chosen) - {"all", "throughput", *OTHER_SUITES}:
        sys.exit(f"No suite is called {min(unknown)}. Choose from: all, throughput, {', '.join(OTHER_SUITES)}.")
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {os.cpu_count()} cores")
    for name in ["throughput", *OTHER_SUITES] if "all" in chosen else chosen:
        throughput() if name == "throughput" else suite(name)
