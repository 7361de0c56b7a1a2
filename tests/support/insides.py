"""All that tests of a whole engine know of its insides. Use the public API, or build a part alone, where that serves.

What the engine does after a commit's reply, such as dropping a run from memory, is awaited and never asserted at once.
"""

import asyncio
import gc
import json
import os
import sqlite3
import tempfile
from contextlib import closing, contextmanager, suppress
from functools import cache
from pkgutil import resolve_name
from types import SimpleNamespace

from support.waiting import until

from aioflow.engine.support.commands import DECLARED
from aioflow.store import sqlite
from aioflow.store.database import Execute

# Where each limit is defined, and where it is imported by name.
_LIMITS = {
    "argument_bytes": ["engine.execution.large_arguments.BUDGET"],
    "backlog_cached": ["engine.assets.backlog.CACHED"],
    "backlog_page": ["engine.assets.backlog.PAGE"],
    "backlog_page_bytes": ["engine.assets.backlog.PAGE_BYTES"],
    "busy_limit": ["engine.node.leader.BUSY_LIMIT"],
    "callbacks_at_once": ["engine.execution.callbacks.MAX_CONCURRENT"],
    "computing_period": ["engine.support.computing.PERIOD"],
    "count_limit": ["store.pages.COUNT_LIMIT"],
    "durable_calls": ["engine.steps.journal.MOST_CALLS"],
    "expiry_period": ["engine.waits.shared_checks.EXPIRY_PERIOD"],
    "findings": ["store.queries.attention.MOST"],
    "forecast_runs": ["engine.oneshot.forecast._RUNS_AT_ONCE"],
    "inlet_history": ["store.pruning.INLET_HISTORY"],
    "keys_per_piece": ["model.assets.asset_events.KEYS_PER_PIECE"],
    "last_commit": ["engine.node.shutdown.LAST_COMMIT"],
    "likely_runs": ["store.queries.listings.likely._RUNS"],
    "line_bytes": ["engine.runs.overflow.LINE_BYTES"],
    "lock_wait": ["store.sqlite.LOCK_WAIT"],
    "loop_tasks": ["model.loop.MAX_LOOP_TASKS"],
    "partition_parts": ["engine.assets.partition_queues.PARTS"],
    "pruned_rows": ["store.pruning.ROWS"],
    "queued_page": [f"engine.runs.{name}.PAGE" for name in ("run_cache", "run_loader", "run_limits")],
    "recent_generation": ["engine.support.recent_set.GENERATION"],
    "remask_pause": ["engine.node.dag_metadata.REMASK_PAUSE"],
    "rows_per_slice": ["store.rows.SLICE", "engine.runs.run_cache.SLICE"],
    "longest_poll": ["web.live.LONGEST_POLL"],
    "scan_slice": ["store.queries.scans.SLICE"],
    "sign_in_code": ["web.sign_in.CODE_SECONDS"],
    "task_backlog": [f"engine.runs.{name}.BACKLOG" for name in ("lifecycle", "run_loader", "overflow")],
    "wakes_per_slice": ["engine.waits.parked.SLICE"],
    "warnings_timeout": ["engine.api.maintenance.WARNINGS_TIMEOUT"],
    "watchdog_period": ["engine.execution.watchdog.PERIOD"],
    "worker_busy_limit": ["engine.node.leader.WORKER_BUSY_LIMIT"],
}
# Async methods that a test may delay, fail or count.
_STEPS = {
    "leave_work": ("engine.node.worker:_Term", "aclose"),
    "prepare_dag": ("engine.schedules.lateness:Deadlines", "prepare"),
    "read_asset_updates": ("engine.assets.history:AssetHistory", "page"),
    "read_external_state": ("store.queries.history:HistoryQueries", "external_state"),
    "read_live_counts": ("store.queries.runs:RunQueries", "live_counts"),
    "read_reports": ("store.queries.processes:ProcessQueries", "leases_and_batches"),
    "read_runs": ("store.queries.runs:RunQueries", "whole"),
    "serve_inbox": ("engine.node.inbox:Inbox", "serve"),
    "take_inbox": ("engine.node.inbox:Inbox", "take"),
}


def set_limits(monkeypatch, **limits):
    """Bring what happens only at a large size, or after a long time, within a test's reach."""
    for name, value in limits.items():
        for path in _LIMITS[name]:
            monkeypatch.setattr(f"aioflow.{path}", value)


@cache
def _empty_store():
    with closing(sqlite3.connect(":memory:")) as connection:
        sqlite._migrate("", connection)
        return connection.serialize()


def copy_new_stores(monkeypatch):
    """The migrations take a third of the time in which a new engine starts and stops."""
    image, real = _empty_store(), sqlite.SqliteDatabase.open

    async def open_copy(path):
        if not path.exists():
            # A link appears whole, and never replaces a store that another process has just made.
            with suppress(OSError), tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as copy:
                copy.write(image)
                os.link(copy.name, path)
        return await real(path)

    monkeypatch.setattr(sqlite.SqliteDatabase, "open", open_copy)


def config_of(engine):
    return engine._config


def clock_of(engine):
    return engine._clock


def stall(clock, seconds):
    """Time passes with no turn of the loop, as in a garbage collection or on a busy machine."""
    clock._now += seconds


def key_of(run):
    """The number that its rows are stored under."""
    return run._key


def _session(engine):
    return engine._running


def _leader(engine):
    return _session(engine).leader


# What is stored, for promises about the store itself: that it holds no secret, or that nothing is left in it.


def _store(engine):
    return engine._store


def database_of(engine):
    return _store(engine).database


async def stored_rows(engine, sql, *parameters):
    return await _store(engine).meta.rows(sql, *parameters)


async def stored_value(engine, sql, *parameters):
    return await _store(engine).meta.value(sql, *parameters)


async def count(engine, table):
    return await stored_value(engine, f"SELECT count(*) FROM {table}")


async def change_store(engine, sql):
    """Behind the leader's back."""
    await _store(engine).database.write([Execute(sql)])


async def add_index(engine, sql):
    # A write on SQLite may not change the schema.
    await (change_store if hasattr(_store(engine).database, "schema") else stored_rows)(engine, sql)


def last_event_seq(engine):
    return _session(engine).hub.last_seq


# What is in memory.


async def left_memory(engine, but=0):
    """Wait until all runs but so many have left memory. A virtual clock stands still meanwhile."""
    await until(lambda: len(_leader(engine).run_cache.runs) == but)


def evict_callers(engine, chosen):
    """Have those tasks that have made durable calls, and for which `chosen()` says so, leave memory at once."""
    for attempt in list(_leader(engine).attempts.running):
        if attempt.ti.journal is not None and chosen():
            attempt.ti.journal.restart()


def runs_in_memory(engine):
    return len(_leader(engine).run_cache.runs)


async def parked_in_store(engine):
    await until(lambda: stored_value(engine, "SELECT 1 FROM runs WHERE wake_at > 1"))


async def stopped_code_returned(engine):
    await until(lambda: not _leader(engine).attempts.lingering)


async def timeouts_count(engine):
    """They do from when the engine hears of a start. From another host, that may be after the code has begun."""
    await until(lambda: all(attempt.timer for attempt in _leader(engine).attempts.running))


async def callbacks_done(engine):
    await _session(engine).submit("callbacks_done", {})


async def nobody_leads(engine):
    async def is_free():
        return not await _session(engine).election.is_taken()

    await until(is_free)


def queued_tasks(engine, dag_id):
    return _leader(engine).catalog[dag_id].limit.backlog


def cached_updates(engine, dag_id, asset):
    return _leader(engine).assets.queues[dag_id][asset.key].oldest


def pools_in_force(engine):
    return _leader(engine).pools.sizes


def variable_in_force(engine, key):
    return _session(engine).secrets.variable(key)


# Races that a caller cannot bring about at will.


def around(monkeypatch, step, wrapper):
    """In engines that start from now on, and for the store's reads at once, each call is `await wrapper(call)`."""
    path, name = _STEPS[step]
    owner = resolve_name(f"aioflow.{path}")
    method = getattr(owner, name)

    async def wrapped(*args, **kwargs):
        return await wrapper(lambda: method(*args, **kwargs))

    if method in DECLARED:
        monkeypatch.setitem(DECLARED, wrapped, DECLARED[method])
    monkeypatch.setattr(owner, name, wrapped)


def hold_wakes(monkeypatch):
    """A signal wakes one waiter, and the rest when the event that this gives is set."""
    go_on = asyncio.Event()
    set_limits(monkeypatch, wakes_per_slice=1)
    monkeypatch.setattr("aioflow.engine.waits.parked.asyncio", SimpleNamespace(sleep=lambda _: go_on.wait()))
    return go_on


def around_commits(monkeypatch, engine, wrapper):
    """From now on, each commit is `await wrapper(commit, steps)`."""
    election = _session(engine).election
    write = election.write
    monkeypatch.setattr(election, "write", lambda steps: wrapper(lambda: write(steps), steps))


def after_next_read_of_waiters(monkeypatch, engine, overtake):
    """`await overtake()` comes between a signal's read of its waiters and its use of them."""
    queries = _store(engine).runs
    read = queries.waiting_on

    async def overtaken(*arguments):
        monkeypatch.setattr(queries, "waiting_on", read)
        found = await read(*arguments)
        await overtake()
        return found

    monkeypatch.setattr(queries, "waiting_on", overtaken)


async def stood_for_election(monkeypatch, engine, times):
    election, results = _session(engine).election, []
    take = election.take

    async def counted(on_lost):
        results.append(won := await take(on_lost))
        return won

    monkeypatch.setattr(election, "take", counted)
    await until(lambda: len(results) >= times or any(results))


async def cancel_before_its_first_commit(engine, dag_id, run_id):
    """For a run whose trigger is under way."""
    while (dag_id, run_id) not in _leader(engine).run_cache.by_id:
        await asyncio.sleep(0)
    await _session(engine).submit("cancel", {"dag_id": dag_id, "run_id": run_id, "reason": "No."})


async def load_run_while_its_dag_is_away(engine, dag, run_id):
    """The DAG returns before the run can leave memory again."""
    leader = _leader(engine)
    leader.catalog.remove(dag.dag_id)
    await leader.run_cache.find(dag.dag_id, run_id)
    await leader.catalog.load([dag])


def lose_dag(engine, dag_id):
    """What a reload does when the DAG is gone from its file."""
    _leader(engine).catalog.remove(dag_id)


async def ask_vouched(engine, dag_id, confs):
    """Trigger runs by their ids, as a follower does that still has the DAG."""
    entries = [[json.dumps(conf), run_id] for run_id, conf in confs.items()]
    await _session(engine).submit("trigger_many", {"dag_id": dag_id, "entries": entries, "vouched": True}, None)


async def reload_unedited(engine, file):
    """As the engine does, in its own time, for a file that reads something which may have changed."""
    return await _leader(engine).reloader.reload(expired=[str(file)])


def limit_keys_in_memory(engine):
    gc.collect()
    return sum(len(each.keys) for each in _leader(engine).limits._names.values())


async def taken_on(engine, processes):
    """Wait until the leader has adopted all attempts, and would give work to just so many other processes."""

    def has():
        members = _leader(engine).sharing._members
        return members and members.adopted.is_set() and len(members.placement._available) == processes

    await until(has)


@contextmanager
def sqlite_steps(monkeypatch):
    """Gives a list that grows by one for each hundred steps that SQLite takes to read."""
    steps, read = [], sqlite._read_all

    def counted(reads, path, connection):
        connection.set_progress_handler(lambda: steps.append(None), 100)
        try:
            return read(reads, path, connection)
        finally:
            connection.set_progress_handler(None, 0)

    with monkeypatch.context() as patch:
        patch.setattr(sqlite, "_read_all", counted)
        yield steps


async def runs_in_line(engine, dag_id, line):
    """The first few of those that wait for slots outside memory."""
    return await engine._store.runs.in_line(dag_id, line, 5)
