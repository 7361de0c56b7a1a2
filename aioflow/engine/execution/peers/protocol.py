"""What the leader and another process tell each other: lists of entries, each of which begins with its kind."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.engine.execution.workers.remote import TRY_FIELDS, PackedError, Remains, RunCopy, pack_outcome, read_run
from aioflow.model.runtime.attempt import Outcome
from aioflow.model.runtime.effects import NO_EFFECTS
from aioflow.model.runtime.iteration import seen_in_iteration
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.triggers import TriggerSpec
from aioflow.model.values.large_text import off_loop_if_large
from aioflow.store.queries.processes import Batch, ProcessQueries

Entry = tuple[Any, ...]
Result = dict[str, str] | bytes
"""The XComs of a plain success, or else a packed outcome."""

# From the leader: a `Job`'s fields; an attempt's id and the cause; and a new leader's settings for tasks, which
# also ask for all that is known.
RUN, STOP, HELLO = "run", "stop", "hello"
# To the leader, about an attempt, whose id follows.
BEGUN, IDLE, LOG, PUSH = "begun", "idle", "log", "push"
# Its end is one of these, with whether its code still runs. If so, `GONE` follows.
ENDED, RETURNED, MOVED, CUT_OFF, GONE = "ended", "returned", "moved", "cut_off", "gone"
# Before either: it was stopped, but its code ran to the end and left these XComs, so there is work to undo.
COMPLETED = "completed"
# To the leader, about the process.
SECRET, LEFT = "secret", "left"

# Results of so many upstream tasks, each of up to so many characters, go along with a job. Others are read on demand.
_RESULTS_SENT = 256
_RESULT_SIZE = 2**15


class Unreadable(NamedTuple):
    """A batch that was written with another key, or by another release."""

    reason: str


def pack(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


async def read_batch(queries: ProcessQueries, recipient: str, batch: Batch) -> Any:
    """Gives its value, or else an `Unreadable`."""
    try:
        return pickle.loads(await off_loop_if_large(sum(map(len, batch.parts)), queries.open, recipient, batch))
    except Exception as error:
        return Unreadable(str(error))


class SentRun(NamedTuple):
    key: int
    copy: RunCopy
    facts: RunFacts

    @staticmethod
    def of(run: LiveRun) -> "SentRun":
        return SentRun(run.key, RunCopy.of(run), run.facts)


class Job(NamedTuple):
    id: int
    code: str
    run: SentRun
    task_id: str
    iteration: int
    map_index: int
    try_number: int
    started_at: float
    is_check: bool
    attributes: bytes
    """Those of its `ti` that differ from a first try's, pickled."""
    results: dict[tuple[str, int], dict[str, str]]
    """All the XComs of some upstream instances."""
    items: dict[tuple[Any, ...], Any]
    """The answers to its reads of its mapping's input."""


def job_entry(number: int, code: str, run: SentRun, task: LiveTask, ti: TaskInstance, is_check: bool) -> Entry:
    """A plain tuple, which pickles several times as fast as a `Job`."""
    operator = ti.task
    place = operator.task_id, operator.loop_iteration, ti.map_index, ti.try_number, ti.started_at
    return RUN, number, code, run, *place, is_check, _attributes(ti), _results(task), _items(task, ti)


def _attributes(ti: TaskInstance) -> bytes:
    own = vars(ti)
    found = {name: own[name] for name in TRY_FIELDS if name in own and (name != "pushed" or own[name])}
    if not found:
        return b""
    if ti.wait is not None:
        found["wait"] = replace(ti.wait, watch=None)
        with suppress(Exception):
            return pickle.dumps(found)
        # A shared check's answer may be any object. Without it, the sensor asks for itself.
        found["wait"].answer = None
    return pickle.dumps(found)


def _results(task: LiveTask) -> dict[tuple[str, int], dict[str, str]]:
    found, run, mapping = {}, task.run, task.node.mapping
    for node in task.node.upstream[:_RESULTS_SENT]:
        if node.mapping is None:
            above = run.tasks.get(node.task_id)
        else:
            above = run.find(node.task_id, task.index) if node.mapping is mapping else None
        if above is not None and above.state == "success" and not above.facts.passed_over and not above.facts.lacks:
            xcom = above.xcom or {}
            if sum(map(len, xcom.values())) <= _RESULT_SIZE:
                found[above.task_id, above.index] = xcom
    return found


def _items(task: LiveTask, ti: TaskInstance) -> dict[tuple[Any, ...], Any]:
    operator = ti.task
    if operator.expansion is None or not operator.expansion.sources:
        return {}
    recorder = _Recorder(lambda name, args: read_run(task.run, name, args))
    run: Any = recorder
    if operator.loop_group is not None:
        run = seen_in_iteration(run, operator.loop_group, operator.loop_iteration)
    # What fails here fails again in the attempt, which reports it.
    with suppress(Exception):
        operator.expansion.source_fingerprint(run, task.index)
    return recorder.answers


class _Recorder:
    """Stands in for a run, to learn which items an instance reads."""

    def __init__(self, read: Callable[[str, tuple[Any, ...]], Any]) -> None:
        self._read = read
        self.answers: dict[tuple[Any, ...], Any] = {}

    def input_length(self, *args: Any) -> Any:
        return self.answers.setdefault(("input_length", *args), self._read("input_length", args))

    def input_item(self, *args: Any) -> None:
        self.answers["input_item", *args] = self._read("input_item", args)


def pack_result(outcome: Outcome, ti: TaskInstance, has_callbacks: bool) -> Result:
    if outcome.state == "success" and outcome.effects is NO_EFFECTS and not outcome.shown and not has_callbacks:
        return outcome.xcom
    if outcome.wait is not None and isinstance(spec := outcome.wait.watch, TriggerSpec) and ti.task.is_remote:
        # The leader runs it, from its own load of the file.
        outcome.wait.watch = TriggerSpec(spec.paths, spec.arguments, spec.owner, spec.package, spec.may_block)
    if ti.remains is None:
        return pack_outcome(outcome, ti)
    error = ti.remains.error if ti.stopping is None else PackedError.of(ti.stopping)
    return pickle.dumps((replace(outcome, exception=None), Remains(error, ti.remains.traces)))
