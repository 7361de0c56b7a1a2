"""Records as the store holds them. A value that contains a known secret is encrypted on the way."""

import asyncio
import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from aioflow.core.facts import NO_FACTS, TaskFacts
from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Plan
from aioflow.core.records import MAPPED, LiveTask, MappedTask, Step
from aioflow.core.steps import restore_step
from aioflow.exceptions import StoreError
from aioflow.model.runtime.run_facts import NO_RUN_FACTS, RunFacts, non_defaults
from aioflow.model.runtime.waits import Wait
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.states import TASK_STATES, RunState, RunType
from aioflow.model.values import codec, large_text
from aioflow.secrets import masking as secrets
from aioflow.secrets.vault import Vault
from aioflow.store.database import Row, Table, storable
from aioflow.store.records import RunInfo, TaskInfo, moment, moment_if
from aioflow.store.schema import IN_LANE, LARGE_MARK, LARGE_XCOM
from aioflow.store.signal_names import SignalNames
from aioflow.store.structure import version_ran

# How many rows become records before other coroutines get to run.
SLICE = 2000
_SHORTEST_SHARED = 16
# Begins the `extra` of a step. Its record is plain text, since a replay reads thousands of them at once.
CALL = "call "
_TASK_FACTS = frozenset(TaskFacts._fields)
# What `TaskInfo` shows of a task's `extra`. The rest is the engine's own bookkeeping.
_PUBLIC = frozenset(
    {"error", "rendered", "note", "map_index_name", "retry_at", "marked_at", "passed_over", "stopped", "still_running"}
    | {"undone", "triggered"}
)
_to_json = json.JSONEncoder(separators=(",", ":"), default=str, skipkeys=True).encode
# Loaded runs would otherwise each hold their own copies of the same few names.
_notes_from_json = json.JSONDecoder(object_pairs_hook=lambda pairs: {sys.intern(k): v for k, v in pairs}).decode


class RunRow(NamedTuple):
    """With `conf` and `extra` as they are stored."""

    key: int
    dag_id: str
    run_id: str
    run_type: str
    logical_date: float
    run_after: float
    conf: str
    schedule: str
    interval_start: float
    interval_end: float
    state: str
    started_at: float
    ended_at: float
    wake_at: float
    extra: str
    version: str
    lane: str

    @property
    def version_ran(self) -> str:
        return version_ran(self.state, self.started_at, self.version)


class RunOutline(NamedTuple):
    """The columns of a run that are small and never encrypted."""

    key: int
    dag_id: str
    run_id: str
    logical_date: float
    state: str
    started_at: float
    ended_at: float


class TaskRow(NamedTuple):
    """What `TaskInfo` is made from, with `extra` as it is stored."""

    task_id: str
    map_index: int
    state: str
    try_number: int
    started_at: float
    ended_at: float
    extra: str


TASK_COLUMNS = ", ".join(f"tasks.{name}" for name in TaskRow._fields)


class CallbackRow(NamedTuple):
    run: int
    task_id: str
    map_index: int
    try_number: int
    state: str
    error: str


class StoredRun(NamedTuple):
    row: RunRow
    tasks: list[Row]
    waits: list[Row]
    callbacks: list[CallbackRow]


def _with_call(step: Step, extra: str) -> str:
    return f"{CALL}{step.kind} {step.digest} {step.seen} {step.order} {'1' if step.joined else '0'};{extra}"


def split_call(extra: str) -> tuple[str, str]:
    """A step's `extra` as the record of its call, and what any task has there."""
    record, _, rest = extra[len(CALL) :].partition(";")
    return record, rest


class RowCodec:
    def __init__(self, vault: Vault) -> None:
        self.vault = vault
        self.signal_names = SignalNames(vault)
        # The instances of a mapping often have the same facts and notes, and then share them.
        self._last_extra: tuple[str, TaskFacts, dict[str, Any] | None] = "", NO_FACTS, None

    def seal(self, text: str, always: bool = False) -> str:
        return self.vault.encrypt(text) if always or secrets.holds_secret(text) else text

    def check_key(self, text: str) -> None:
        """Fail now if this text will have to be encrypted, and cannot be."""
        self.seal(text)

    def sealed(self, table: Table, row: Row) -> Row:
        values = list(row)
        for column, position in table.sealed.items():
            values[position] = self.seal(values[position], column in table.secret)
        return tuple(values)

    def unseal(self, text: str) -> str:
        return self.vault.decrypt(text) if text[:1] == "!" else text

    def notes(self, text: str) -> dict[str, Any] | None:
        if text.startswith(CALL):
            text = split_call(text)[1]
        return _notes_from_json(self.unseal(text)) if text else None

    def run_facts(self, text: str) -> RunFacts:
        return RunFacts.load(self.notes(text) or {}) if text else NO_RUN_FACTS

    def parent_of(self, extra: str) -> int:
        """From a run's row. One that cannot be decrypted has none, so that it holds up no work on other runs."""
        try:
            return self.run_facts(extra).parent
        except StoreError:
            return 0

    def mapped_length(self, extra: str) -> int:
        """How many instances a mapped task has, from its own row."""
        length: int = (self.notes(extra) or {})["length"]
        return length

    def run_info(self, row: RunRow) -> RunInfo:
        facts = self.run_facts(row.extra)
        partition = facts.partition
        return RunInfo(
            row.dag_id,
            row.run_id,
            RunType(row.run_type),
            RunState(row.state),
            moment(row.logical_date),
            moment(row.interval_start),
            moment(row.interval_end),
            moment(row.run_after),
            moment_if(row.started_at),
            moment_if(row.ended_at),
            conf=codec.decode(self.unseal(row.conf)),
            reason=secrets.mask(facts.reason or facts.failure),
            held=facts.held,
            labels=dict(facts.labels),
            version=row.version_ran,
            partition_key=partition.key if partition else None,
            partition_date=None if partition is None or partition.date is None else moment(partition.date),
        )

    def task_info(self, row: Row) -> TaskInfo:
        """From the columns of a `TaskRow`."""
        task_id, index, state, try_number, started_at, ended_at, extra = row
        stored = extra and self.notes(extra)
        notes = secrets.mask_value({name: stored[name] for name in stored if name in _PUBLIC}) if stored else {}
        times = moment_if(started_at), moment_if(ended_at)
        return TaskInfo(task_id, index, TASK_STATES[state], try_number, *times, notes.pop("error", ""), notes)

    def _extra(self, fields: dict[str, Any]) -> str:
        return self.seal(_to_json(fields)) if fields else ""

    def of_run(self, run: LiveRun) -> Row:
        return (
            run.key,
            run.dag_id,
            run.run_id,
            run.run_type,
            run.logical_date,
            run.run_after,
            run.conf if run.conf == "{}" else self.seal(run.conf),
            run.schedule,
            run.interval_start,
            run.interval_end,
            run.state,
            run.started_at,
            run.ended_at,
            run.wake_at,
            "" if run.facts is NO_RUN_FACTS else self._extra(non_defaults(run.facts)),
            run.version,
            run.lane,
        )

    def of_tasks(self, tasks: Iterable[LiveTask]) -> tuple[list[Row], list[Row]]:
        """Their rows, and the instances that have large XComs, each with those, for `of_large_xcoms`."""
        rows: list[Row] = []
        large: list[Row] = []
        sealing = secrets.any_known()
        # A repair gives many tasks in a row the same facts.
        facts, notes, extra = NO_FACTS, None, ""
        for task in tasks:
            task.dirty = False
            result = others = ""
            if xcom := task.xcom:
                result = xcom.get(RETURN_VALUE, "")
                has_others = len(xcom) > bool(result)
                if (_size(xcom) if has_others else len(result)) > LARGE_XCOM:
                    large.append((task.run.key, task.task_id, task.index, dict(xcom)))
                    result, others = result and LARGE_MARK, LARGE_MARK * has_others
                elif has_others or sealing:
                    result, others, _ = self._of_xcoms(xcom)
            if task.facts is not facts or task.notes is not notes:
                facts, notes = task.facts, task.notes
                extra = self._extra((notes or {}) | ({} if facts is NO_FACTS else non_defaults(facts)))
            rows.append(
                (
                    task.run.key,
                    task.task_id,
                    task.index,
                    task.state,
                    task.try_number,
                    task.started_at,
                    task.ended_at,
                    _with_call(task, extra) if type(task) is Step else extra,
                    result,
                    others,
                )
            )
        return rows, large

    async def of_large_xcoms(self, large: list[Row]) -> list[Row]:
        def rows() -> list[Row]:
            return [(run, task_id, index, *self._of_xcoms(xcom)) for run, task_id, index, xcom in large]

        # Many middling values together must not cost each commit a thread.
        return await large_text.off_loop_if_large(sum([_size(row[-1]) for row in large]) // 8, rows)

    def _of_xcoms(self, xcom: dict[str, str]) -> tuple[str, str, bytes]:
        if secrets.any_known():
            xcom = {key: self._seal_xcom(text) for key, text in xcom.items()}
        result = xcom.get(RETURN_VALUE, "")
        others = _other_xcoms(xcom, result) if len(xcom) > bool(result) else ""
        has_binary = large_text.LargeText in map(type, xcom.values())
        return result, others, large_text.join_binary([result, *xcom.values()]) if has_binary else b""

    def _seal_xcom(self, text: str) -> str:
        return self.vault.encrypt(large_text.whole(text)) if large_text.holds_secret(text) else text

    @staticmethod
    def of_tries(tries: Iterable[Row]) -> list[Row]:
        return [(*row, storable(secrets.mask(error)) if error else "") for *row, error in tries]

    def of_wait(self, task: LiveTask, wait: Wait) -> Row:
        return (
            task.run.key,
            task.task_id,
            task.index,
            storable(self.signal_names.stored_key(wait.key or "")),
            wait.kind,
            storable(secrets.mask(wait.what)),
            wait.since,
            float(wait.due or 0),
            float(wait.deadline or 0),
            # A polled wait's answer stays in memory, since its checks write nothing.
            storable(secrets.mask(wait.last_answer)) if wait.durable else "",
            # Wrapped, since stored text that begins with "!" is taken for ciphertext.
            _to_json(wait.data) if wait.data else "",
        )

    async def run(self, stored: StoredRun, plan: Plan) -> LiveRun:
        """Its tasks are detached until it is rebuilt. A large run is decoded in slices."""
        row, tasks, waits, _ = stored
        run = LiveRun(row.key, plan, sys.intern(row.dag_id), row.run_id, row.logical_date, row.run_after)
        run.interval_start, run.interval_end = row.interval_start, row.interval_end
        run.started_at, run.ended_at, run.wake_at = row.started_at, row.ended_at, row.wake_at
        run.state, run.run_type, run.conf = sys.intern(row.state), sys.intern(row.run_type), self.unseal(row.conf)
        run.facts, run.version = self.run_facts(row.extra), sys.intern(row.version)
        run.schedule, run.lane, run.in_lane = row.schedule, row.lane, row.wake_at == IN_LANE
        records: defaultdict[str, dict[int, LiveTask]] = defaultdict(dict)
        # Each row is freed as its record is made, or a large run would need twice its memory.
        tasks.reverse()
        while tasks:
            *columns, result, others, data = tasks.pop()
            task = self._task(columns, run)
            if result or others:
                task.xcom = await self.xcoms(result, others, data) or None
            if type(task) is not Step:
                records[task.task_id][task.index] = task
            if len(tasks) % SLICE == SLICE - 1:
                await asyncio.sleep(0)
        while waits:
            _, task_id, index, *wait = waits.pop()
            task = (run.calls and run.step(task_id)) or records[task_id][index]
            task.wait = self._wait(wait, deferred=task.state == "deferred")
            if len(waits) % SLICE == SLICE - 1:
                await asyncio.sleep(0)
        run.detach(chain.from_iterable(map(dict.values, records.values())))
        return run

    def _task(self, row: Row, run: LiveRun) -> LiveTask:
        _, task_id, index, state, try_number, started_at, ended_at, extra = row
        task: LiveTask
        if extra.startswith(CALL):
            record, extra = split_call(extra)
            task = restore_step(run, task_id, state, record)
        else:
            task_id = sys.intern(task_id)
            task = MappedTask(run, task_id) if state == MAPPED else LiveTask(run, task_id, index)
        task.state, task.try_number, task.started_at, task.ended_at = (
            sys.intern(state),
            try_number,
            started_at,
            ended_at,
        )
        if extra:
            if extra != self._last_extra[0]:
                stored = self.notes(extra) or {}
                facts = {name: stored.pop(name) for name in _TASK_FACTS.intersection(stored)}
                self._last_extra = extra, TaskFacts(**facts) if facts else NO_FACTS, stored or None
            _, task.facts, task.notes = self._last_extra
        return task

    async def xcoms(self, result: str, others: str, data: bytes | None) -> dict[str, str]:
        # A plain result alone is used as it is.
        size = len(others) + len(data or b"") + len(result) * bool(others or result[:1] == "!")
        return await large_text.off_loop_if_large(size, self._xcoms, result, others, data)

    def _xcoms(self, result: str, others: str, data: bytes | None) -> dict[str, str]:
        found = {RETURN_VALUE: self.unseal(result)} if result else {}
        for key, text in json.loads(others).items() if others else ():
            found[key] = self.unseal(text) if type(text) is str else result[text[0] : text[1]]
        return large_text.attach_binary(found, data) if data else found

    def _wait(self, row: Row, deferred: bool) -> Wait:
        key, kind, what, since, due, deadline, answer, data = row
        return Wait(
            what=what,
            kind=sys.intern(kind),
            due=due or None,
            deadline=deadline or None,
            key=self.signal_names.real_key(key) or None,
            data=json.loads(self.unseal(data)) if data else "",
            deferred=deferred,
            last_answer=sys.intern(answer),
            since=since,
        )


def _size(xcom: dict[str, str]) -> int:
    return sum(map(len, (*xcom, *xcom.values())))


def _other_xcoms(xcom: dict[str, str], result: str) -> str:
    """A text that lies inside the result, as the items of `multiple_outputs` do in order, is stored as its span."""
    others: dict[str, str | list[int]] = {}
    end, misses = 0, 0
    for key, text in xcom.items():
        if key == RETURN_VALUE:
            continue
        others[key] = text
        # A miss may search the whole result.
        if len(text) > _SHORTEST_SHARED and misses < 8:
            start = result.find(text[:256], end)
            if start >= 0 and result.startswith(text, start):
                end = start + str.__len__(text)
                others[key] = [start, end]
            else:
                misses += 1
    return _to_json(others)
