"""Deleting old history in small commits. Only the rows of runs themselves need the leader."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import takewhile
from math import inf

from aioflow.model.assets.asset_events import INLET_HISTORY
from aioflow.model.runtime.waits import run_key
from aioflow.store.database import Execute, Row, Table, delete, marks
from aioflow.store.queries.base import Queries
from aioflow.store.queries.events import as_commits
from aioflow.store.schema import ACTIVITY, ASSET_EVENTS, AUDIT, BY_RUN, FAILED_UNDO, META, SIGNAL_CLAIMS, SIGNALS
from aioflow.store.still_read import unread_runs
from aioflow.store.store import Store

# The most that one commit deletes: runs, signals or commits' events; and rows that belong to runs.
PAGE = 200
ROWS = 2000
_NAMES_AT_ONCE = 400
# Begins the name of a `meta` row that lists runs which are gone, but whose tasks and logs may still be there.
_LEFTOVERS = "leftovers "
_MADE_AT = "coalesce((SELECT made_at FROM delayed_runs WHERE run = runs.key), run_after)"
# Each with the seq of the send before it, and whether it is the latest of its name.
_OLD_SIGNALS = (
    "SELECT name, seq, (SELECT coalesce(max(seq), 0) FROM signals AS other WHERE name = signals.name "
    "AND seq < signals.seq), NOT EXISTS (SELECT 1 FROM signals AS other WHERE name = signals.name "
    f"AND seq > signals.seq) FROM signals WHERE (name, seq) > (?, ?) AND sent_at <= ? ORDER BY name, seq LIMIT {PAGE}"
)
# A signal may outlast the runs that have had it, and must not count again for their sensors.
_KEEP_CLAIMS = (
    "INSERT INTO signal_claims SELECT 0, dag_id || ' ' || sensor, first, name, dag_id, sensor, first, min(last_run), "
    "min(last_seq) FROM signal_claims AS claim WHERE run IN ({}) AND EXISTS (SELECT 1 FROM signals "
    "WHERE name = claim.name AND seq >= claim.first) GROUP BY name, dag_id, sensor, first ON CONFLICT DO NOTHING"
)


@dataclass(slots=True)
class Pruned:
    """How much a pruning deleted. `held_by` names a subscription that keeps older events."""

    runs: int = 0
    events: int = 0
    signals: int = 0
    held_by: str | None = None
    """A subscription that has yet to handle old events, which were therefore kept."""


class Pruning(Queries):
    def __init__(
        self,
        store: Store,
        delete_runs: Callable[..., Awaitable[int]],
        now: float,
        age: float,
        dry_run: bool = False,
    ) -> None:
        """`delete_runs` asks the leader, with `keys` and `before`, and gives how many went."""
        super().__init__(store.database, store.codec)
        self._write = store.write_with_retry
        self._delete_runs = delete_runs
        self._before = now - age
        self._now, self._age = now, age
        self._dry_run = dry_run
        self._pruned = Pruned()
        self._would_go: set[int] = set()

    async def run(self) -> Pruned:
        await self._delete_leftovers()
        await self._prune_runs()
        await self._prune_events()
        await self._prune_versions()
        await self._prune_by_age(AUDIT, self._before)
        await self._prune_by_age(ACTIVITY, int(self._before))
        # A run that is still live may yet come to wait for what was there when it was made.
        oldest_live = await self.value(f"SELECT min({_MADE_AT}) FROM runs WHERE wake_at >= 0")
        unneeded = min(self._now, oldest_live or self._now) - self._age
        await self._prune_signals(unneeded)
        await self._prune_asset_updates(unneeded)
        await self._prune_expired_values()
        return self._pruned

    async def _prune_runs(self) -> None:
        for dag_id, last_date in (await self._latest_old_dates()).items():
            async for keys in unread_runs(self, dag_id, last_date, self._before, self._now):
                if self._dry_run:
                    self._would_go.update(await prunable(self, keys, self._before))
                    self._pruned.runs = len(self._would_go)
                else:
                    self._pruned.runs += await self._delete_runs(keys=keys, before=self._before)
                    await self._delete_leftovers()

    async def _latest_old_dates(self) -> dict[str, float]:
        """For each DAG that has runs of the age to go, the latest logical date among them."""
        columns = f"key, dag_id, logical_date, run_type, {_MADE_AT}, ended_at"
        sql = f"SELECT {columns} FROM runs WHERE key > ? ORDER BY key LIMIT {PAGE}"
        after = 0
        dates: dict[str, float] = {}
        while rows := await self.rows(sql, after):
            for key, dag_id, date, _, _, ended_at in rows:
                after = key
                if 0 < ended_at <= self._before:
                    dates[dag_id] = max(date, dates.get(dag_id, -inf))
            # Keys rise with the time of creation, and these kinds of run are never made before that time.
            if any(kind in ("manual", "scheduled") and due > self._before for *_, kind, due, _ in rows):
                break
        return dates

    async def _delete_leftovers(self) -> None:
        """A run may have a million rows, so they go in slices, after it. A crash leaves them to the next pruning."""
        if self._dry_run:
            return
        for name, listed in await self.rows("SELECT name, value FROM meta WHERE name LIKE ?", f"{_LEFTOVERS}%"):
            keys = json.loads(listed)
            await self._write([Execute(_KEEP_CLAIMS.format(marks(keys)), [keys])])
            for table in BY_RUN:
                # A row of a log, a message or an update can be large.
                most = PAGE if "seq" in table.key else ROWS
                sql = f"SELECT {', '.join(table.key)} FROM {table.name} WHERE run IN ({marks(keys)}) LIMIT {most}"
                while rows := await self.rows(sql, *keys):
                    await self._write([delete(table, rows)])
            await self._write([delete(META, [(name,)])])

    async def _prune_versions(self) -> None:
        """Those of graphs that are not loaded, and that no run has."""
        unused = (
            "FROM dag_versions WHERE NOT EXISTS (SELECT 1 FROM dags WHERE dags.dag_id = dag_versions.dag_id "
            "AND substr(dags.version, 1, 16) = dag_versions.version) AND NOT EXISTS (SELECT 1 FROM runs "
            "WHERE runs.dag_id = dag_versions.dag_id AND runs.version = dag_versions.version)"
        )
        for row in () if self._dry_run else await self.rows(f"SELECT dag_id, version {unused}"):
            await self._write([Execute(f"DELETE {unused} AND dag_id = ? AND version = ?", [row])])

    async def _prune_by_age(self, table: Table, before: float) -> None:
        """For a table that has an index on `at`."""
        old = f"SELECT {', '.join(table.key)} FROM {table.name} WHERE at <= ? ORDER BY at LIMIT {ROWS}"
        while not self._dry_run and (rows := await self.rows(old, before)):
            await self._write([delete(table, rows)])

    async def _prune_events(self) -> None:
        """The last row always stays, since the next leader counts on from it."""
        pruned = self._pruned
        oldest = await self.rows("SELECT last_seq, at, events FROM events ORDER BY last_seq LIMIT 1")
        after = as_commits(oldest)[0].follows if oldest else 0
        while pruned.held_by is None:
            rows, slowest = await self.database.read(
                [
                    (f"SELECT last_seq, at FROM events WHERE last_seq > ? ORDER BY 1 LIMIT {PAGE + 1}", (after,)),
                    ("SELECT name, seq FROM subscriptions ORDER BY seq LIMIT 1", ()),
                ]
            )
            old = [seq for seq, _ in takewhile(lambda row: row[1] <= self._before, rows[:-1])]
            for name, position in slowest:
                if old and position < old[-1]:
                    pruned.held_by, old = name, [seq for seq in old if seq <= position]
            if not old:
                return
            if not self._dry_run:
                # A subscription may have been added since the read.
                handled = "NOT EXISTS (SELECT 1 FROM subscriptions WHERE seq < events.last_seq)"
                await self._write([Execute(f"DELETE FROM events WHERE last_seq <= ? AND {handled}", [old[-1:]])])
            pruned.events, after = pruned.events + old[-1] - after, old[-1]

    async def _prune_signals(self, before: float) -> None:
        """A signal stays while a run that has had it does, since a cleared sensor gets it again."""
        after, kept_name = ("", 0), ""
        while rows := await self.rows(_OLD_SIGNALS, *after, before):
            claims = await self._claims(list({name for name, *_ in rows}))
            signals, remains = [], []
            for name, seq, previous, is_latest in rows:
                after, on_name = (name, seq), claims[name]
                on_it = on_name[bisect_left(on_name, (previous + 1,)) : bisect_left(on_name, (seq + 1,))]
                # Without the latest, an earlier one that stays would count as new.
                if any(run for _, run, _ in on_it) or (is_latest and name == kept_name):
                    kept_name = name
                    continue
                signals.append((name, seq))
                remains += [(0, owner, first, name) for first, _, owner in on_it]
            if signals and not self._dry_run:
                steps = [delete(SIGNALS, signals), delete(SIGNAL_CLAIMS, remains)]
                await self._write([step for step in steps if step.rows])
            self._pruned.signals += len(signals)

    async def _claims(self, names: list[str]) -> defaultdict[str, list[tuple[int, bool, str]]]:
        """For each name, in order: a claim's `first`, whether its run is still there, and if not its `task_id`."""
        run = "run" if self._dry_run else "CASE WHEN run = 0 THEN 0 ELSE 1 END"
        rows = await self.rows(
            f"SELECT DISTINCT name, first, {run}, CASE WHEN run = 0 THEN task_id ELSE '' END FROM signal_claims "
            f"WHERE name IN ({marks(names)}) ORDER BY first",
            *names,
        )
        claims = defaultdict(list)
        for name, first, key, owner in rows:
            claims[name].append((first, bool(key) and key not in self._would_go, owner))
        return claims

    async def _prune_asset_updates(self, before: float) -> None:
        """The latest of each asset stay, however old."""
        long_histories = f"SELECT key FROM asset_events GROUP BY key HAVING count(*) > {INLET_HISTORY}"
        newest_spare = f"SELECT id FROM asset_events WHERE key = ? ORDER BY id DESC LIMIT 1 OFFSET {INLET_HISTORY}"
        old = f"SELECT key, id FROM asset_events WHERE key = ? AND id <= ? AND at <= ? ORDER BY id LIMIT {PAGE}"
        for (key,) in () if self._dry_run else await self.rows(long_histories):
            last = await self.value(newest_spare, key) or 0
            while rows := await self.rows(old, key, last, before):
                await self._write([delete(ASSET_EVENTS, rows)])

    async def _prune_expired_values(self) -> None:
        """Those of assets. A task's go with its run."""
        now, after = self._now, ("", "")
        expired = "FROM kept_values WHERE run = 0 AND expires <= ?"
        sql = f"SELECT owner, key {expired} AND (owner, key) > (?, ?) ORDER BY owner, key LIMIT {PAGE}"
        while not self._dry_run and (rows := await self.rows(sql, now, *after)):
            # One may have been set again since the read.
            chosen = [(now, *row) for row in rows]
            await self._write([Execute(f"DELETE {expired} AND owner = ? AND key = ?", chosen)])
            after = tuple(rows[-1])


def leftovers_row(keys: list[int]) -> Row:
    """For `meta`, in the commit that deletes these runs."""
    return f"{_LEFTOVERS}{keys[0]}", json.dumps(keys)


async def prunable(sql: Queries, keys: list[int], before: float) -> list[int]:
    """A run stays while another waits on it or may resume it, or while it has a failed undo."""
    runs = await sql.rows(
        f"SELECT key, dag_id, run_id, logical_date, state, extra FROM runs WHERE key IN ({marks(keys)}) "
        "AND wake_at < 0 AND ended_at <= ? "
        f"AND NOT EXISTS (SELECT 1 FROM tasks WHERE run = runs.key AND {FAILED_UNDO})",
        *keys,
        before,
    )
    needed = await _needed_by_parents(sql, [(key, state, sql.codec.parent_of(extra)) for key, *_, state, extra in runs])
    names = {
        key: (run_key(dag_id, run_id), run_key(dag_id, date))
        for key, dag_id, run_id, date, *_ in runs
        if key not in needed
    }
    awaited: set[str] = set()
    asked = [name for pair in names.values() for name in pair]
    for first in range(0, len(asked), _NAMES_AT_ONCE):
        some = asked[first : first + _NAMES_AT_ONCE]
        # The range holds the key and those for its parts, which go on with a space.
        rows = await sql.rows(
            f"WITH asked (name) AS (VALUES {', '.join(['(CAST(? AS TEXT))'] * len(some))}) SELECT name FROM asked "
            "WHERE EXISTS (SELECT 1 FROM waits WHERE key > '' AND key BETWEEN name AND name || '!')",
            *some,
        )
        awaited.update(name for (name,) in rows)
    return sorted(key for key, pair in names.items() if awaited.isdisjoint(pair))


async def _needed_by_parents(sql: Queries, runs: list[tuple[int, str, int]]) -> set[int]:
    """Of runs with their states and parents. A retry or a repair that found no child would repeat its finished work."""
    parents = list({parent for *_, parent in runs if parent})
    if not parents:
        return set()
    rows = await sql.rows(f"SELECT key, state FROM runs WHERE key IN ({marks(parents)})", *parents)
    states = {key: state for key, state in rows if state != "success"}
    return {key for key, state, parent in runs if parent in states and "failed" in (state, states[parent])}
