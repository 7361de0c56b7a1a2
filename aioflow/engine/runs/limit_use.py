"""How much of each declared limit is in use, by key. There may be a million keys, so only so many are looked at."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from aioflow.core.admission import UNLIMITED, Limit
from aioflow.core.keyed_limits import KeySlots, LimitKeys
from aioflow.core.records import LiveTask
from aioflow.core.run_lanes import RunLane
from aioflow.engine.runs.limits import RUNS, TASKS, Limits
from aioflow.engine.runs.names import suggest
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.runs.run_limits import RunLimits
from aioflow.engine.support.commands import command, query
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.limits.keys import NoKey
from aioflow.secrets.masking import mask

# How many keys a search reads, how many keys' lanes are counted, and how many queued tasks.
SEARCHED, COUNTED, QUEUED = 50_000, 5000, 50_000


class _Use(NamedTuple):
    kind: str
    key: KeySlots
    waiting: int
    lanes: list[RunLane]


class LimitUse(Part):
    def __init__(self, context: Context, run_cache: RunCache, limits: Limits, run_limits: RunLimits) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._limits = limits
        self._run_limits = run_limits

    @query("limits")
    def declared(self) -> list[list[Any]]:
        """The fields of each `LimitInfo`."""
        return [
            [
                name,
                kind,
                None if of.slots == UNLIMITED else of.slots,
                sorted(map(str, of.rates)),
                of.dag_ids,
                len(of.keys),
            ]
            for (kind, name), of in self._limits.in_force().items()
        ]

    @query("limit_keys")
    async def keys(self, name: str, search: str, limit: int, offset: int) -> list[Any]:
        """The fields of each `LimitKeyInfo` of a page, how many were found, and whether there may be more."""
        found: list[_Use] = []
        in_part, named = False, self._named(name)
        waiting, first_tasks = self._queued() if TASKS in named else (Counter[Limit](), {})
        for kind, of in named.items():
            dag_ids = of.dag_ids if kind == RUNS else []
            chosen, has_more = _matching(of, search, COUNTED // (len(dag_ids) or 1))
            in_part |= has_more
            for key in chosen:
                lanes = [lane for dag_id in dag_ids for lane in self._run_limits.lanes_of(dag_id, key)]
                found.append(_Use(kind, key, waiting[key] + sum([lane.waiting for lane in lanes]), lanes))
        found.sort(key=lambda use: (-use.waiting, -use.key.used, use.key.key))
        page = found[offset : offset + limit]
        first_runs = {use.key: run for use in page if (run := _first_run(use.lanes))}
        await self._learn_texts([run for key, run in first_runs.items() if not key.key and key is not key.of.find("")])
        names = await self.store.limits.names_of_runs(list(first_runs.values()))
        rows = []
        for kind, key, count, _ in page:
            task = first_tasks.get(key)
            first = (task.run.dag_id, task.run.run_id) if task else names.get(first_runs.get(key, 0), (None, None))
            text = mask(key.key)[:250] if key.key or key is key.of.find("") else None
            rows.append([key.digest, text, kind, key.used, count, *self._closed(key), *first, task and task.task_id])
        return [rows, len(found), in_part]

    @command("end_rest")
    def end_rest(self, name: str, key_id: str) -> bool:
        keys = [key for of in self._named(name).values() if (key := of.keys.get(key_id)) is not None]
        return sum(map(self._limits.end_rest, keys)) > 0

    def _named(self, name: str) -> dict[str, LimitKeys]:
        """By kind, since tasks and runs are counted apart."""
        in_force = self._limits.in_force()
        if found := {kind: of for (kind, its_name), of in in_force.items() if its_name == name}:
            return found
        known = sorted({its_name for _, its_name in in_force})
        raise AirflowNotFoundException(f"No loaded DAG has a limit {name!r}. {suggest(name, known)}")

    def _queued(self) -> tuple[Counter[Limit], dict[Limit, LiveTask]]:
        """For each limit, how many queued tasks need it, and the first of them."""
        tasks = self.admission.queued_tasks()[:QUEUED]
        # The tasks of a lane share one object, which is quicker to count by its identity than by its value.
        identities = [id(task.slot_requests) for task in tasks]
        firsts = dict(zip(reversed(identities), reversed(tasks), strict=True))
        waiting, first = Counter[Limit](), dict[Limit, LiveTask]()
        for identity, count in Counter(identities).items():
            for needed, _ in firsts[identity].slot_requests.slots:
                if type(needed) is KeySlots:
                    waiting[needed] += count
                    first.setdefault(needed, firsts[identity])
        return waiting, first

    async def _learn_texts(self, runs: list[int]) -> None:
        """After a restart, the keys of runs are known only by their digests."""
        if runs:
            await self._run_cache.load(runs)
        for run in filter(None, map(self._run_cache.runs.get, runs)):
            with suppress(NoKey, KeyError):
                self._limits.keys_of_run(run)

    def _closed(self, key: KeySlots) -> tuple[float, bool]:
        """Until when nothing may start, or 0, and whether a rest is the cause."""
        gate = key.gate
        return (0.0, False) if gate.size else (max(gate.opens_at, self.now()), gate.rests_until > self.now())


def _matching(of: LimitKeys, search: str, most: int) -> tuple[list[KeySlots], bool]:
    """The oldest keys come first, and a key that has a backlog lives long. One that is spelt out is always found."""
    words = search.lower().split()
    read = list(islice(of.keys.values(), SEARCHED if words else most))
    found = read
    for word in words:
        found = [key for key in found if word in key.key.lower()]
    if words:
        # Or a search could spell out a secret, one letter at a time.
        found = [key for key in found[: most + 1] if mask(key.key) == key.key]
    has_more, found = len(read) < len(of.keys) or len(found) > most, found[:most]
    if words and (exact := of.find(search)) is not None and exact not in found:
        found.append(exact)
    return found, has_more


def _first_run(lanes: list[RunLane]) -> int | None:
    """The one that has waited longest, or else one that holds a slot."""
    waiting = min((lane.front() for lane in lanes if lane.waiting), default=None)
    return waiting or next((run for lane in lanes for run in lane.holders), None)
