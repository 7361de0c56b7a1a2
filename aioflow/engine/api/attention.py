"""The engine's methods for an overview: what needs a person, and how much work has been done over time."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import ceil, inf
from typing import Any, NamedTuple

from aioflow.engine.api.maintenance import LEADER_TIMEOUT, MaintenanceMethods
from aioflow.engine.node.activity import MINUTE, ActivityMeter
from aioflow.engine.node.delays import Delays
from aioflow.engine.runs.run_commands import CANCELLED, MARKED_FAILED
from aioflow.engine.support.config import retention
from aioflow.exceptions import InvalidRequest
from aioflow.secrets.masking import mask
from aioflow.store.queries.attention import Activity, Finding
from aioflow.store.records import moment, moment_if

_LONGEST_PERIOD = 31 * 86400
_STEPS = 60
_MOST_UNDOS = 1000
_LONGEST_CAUSE = 500
_TASK_FAILED = re.compile(r"Task '([^']+)'(?:\[\d+\])? failed: (.+)", re.DOTALL)
# Ids, times and amounts differ between failures that have one cause. A status such as 503 tells causes apart.
_VARYING = re.compile(r"\b(?![45]\d\d\b)[^\W\d]*\d\w*")


class Affected(NamedTuple):
    """A DAG, run or task that a `Concern` is about."""

    dag_id: str
    run_id: str | None
    task_id: str | None


@dataclass(frozen=True, slots=True)
class Concern:
    """Work that needs a person for one reason."""

    id: str
    """The same for as long as the cause is."""
    kind: str
    """broken, failed, late, held, stuck or asking."""
    cause: str
    count: int
    """How many runs it is about, or tasks if they are stuck or asking."""
    capped: bool
    """Whether counting stopped early, so that there may be more."""
    since: datetime | None
    latest: datetime | None
    affected: list[Affected]
    """Latest first. For held and stuck work, only the first of each DAG."""


@dataclass(frozen=True, slots=True)
class ActivityStep:
    """The work that ended in one stretch of time."""

    start: datetime
    tasks_succeeded: int
    tasks_failed: int
    runs_succeeded: int
    runs_failed: int
    queue_age: float
    """The longest that a ready task had waited for a slot, in seconds. It is sampled once a minute."""


class AttentionMethods(MaintenanceMethods):
    async def attention(self, period: timedelta | str = "24h", *, search: str = "") -> list[Concern]:
        """What needs a person, grouped by cause. Each word of `search` is in the cause, the kind or an id.

        - `broken`: a problem of `health()`, or a DAG file that does not load.
        - `failed`: runs that failed within `period`, at most 31 days, and are still failed, and unfinished runs in
          which a task did. Errors that differ only in numbers are one cause. What was cancelled with no reason, or
          marked as failed, is left out. A failed undo is listed until it is dealt with.
        - `late`: unfinished runs that have missed an SLA or a deadline, and schedules that are ten minutes behind.
        - `held`: runs that a deploy has held.
        - `stuck`: work that has waited ten minutes for a slot, lacks its DAG, or does not stop.
        - `asking`: tasks that wait for a person's answer.

        It reads about 1,000 runs of each kind. Failing DAGs get equal shares of that, so one cannot hide another.
        """
        since, stored = self._clock.now() - _seconds(period), self._store.attention
        health = await self.health(ask_leader=False)
        problems = list(health.problems)
        delays: dict[str, list[list[Any]]] | None = await self._ask_leader(Delays.find) if health.ok else {}
        if delays is None:
            delays = {}
            problems.append("The leader does not answer, so stuck work cannot be listed.")
        broken = [Finding(problem, "", None, None, 0) for problem in problems] + [
            Finding(f"{error.file} does not load: {_last_line(error.message)}", "", None, None, 0)
            for error in await self._store.dags.load_errors()
        ]
        by_kind: dict[str, Iterable[Finding]] = {
            "broken": broken,
            "failed": [
                *_by_error(await stored.failures(since)),
                *await stored.failures_in_running_runs(since),
                *await self._failed_undos(),
            ],
            "late": [*await stored.late(), *map(Finding._make, delays.get("late", ()))],
            "held": await stored.held(),
            "stuck": map(Finding._make, delays.get("stuck", ())),
            "asking": (
                one._replace(cause=f"Task {one.task_id!r} waits for an answer.") for one in await stored.asking()
            ),
        }
        found = (concern for kind, findings in by_kind.items() for concern in _grouped(kind, findings))
        return [concern for concern in found if _matches(concern, search.lower().split())]

    async def activity(self, period: timedelta | str = "24h") -> list[ActivityStep]:
        """Throughput and queue age over the last `period`, at most 31 days, in up to 60 steps of whole minutes.

        The last step is still under way. A leader that is killed loses the counts of its last busy minute.
        """
        seconds, now = _seconds(period), self._clock.now()
        step = ceil(seconds / _STEPS / MINUTE) * MINUTE
        count = ceil(seconds / step)
        first = (int(now // step) - count + 1) * step
        # Read first, so that a minute which is stored meanwhile is missed for a moment, and never counted twice.
        rows = await self._store.attention.activity(first, step)
        recent = await self._ask_leader(ActivityMeter.recent) or ()
        rows += (Activity._make(((at - first) // step, *rest)) for at, *rest in recent if at >= first)
        by_step: dict[int, list[Activity]] = {}
        for row in rows:
            by_step.setdefault(min(row.step, count - 1), []).append(row)
        steps, since = [], inf
        for number in reversed(range(count)):
            start, own = first + number * step, by_step.get(number, [])
            # A task that is seen waiting later on was waiting at this step's end too, though nothing took a sample.
            age = max(0.0, start + step - since, *(row.longest_wait for row in own))
            since = min([since, *(row.waiting_since for row in own if row.waiting_since)])
            ended = {name: sum(getattr(row, name) for row in own) for name in Activity._fields[1:5]}
            steps.append(ActivityStep(moment(start), **ended, queue_age=age))
        return steps[::-1]

    async def _failed_undos(self) -> list[Finding]:
        rows = await self._store.runs.failed_undos(_MOST_UNDOS)
        cause, more = "An undo has failed, so its work still stands.", len(rows) == _MOST_UNDOS
        return [Finding(cause, dag_id, run_id, undo, at, more=more) for dag_id, run_id, undo, at in rows]

    async def _ask_leader(self, query: Callable[[Any], Any]) -> Any:
        """None if it does not answer. An overview is needed most just then, so it goes on without."""
        if self._running.follower.unanswered_for < LEADER_TIMEOUT:
            with suppress(TimeoutError):
                async with asyncio.timeout(LEADER_TIMEOUT):
                    return await self._submit(query)
        return None


def _seconds(period: timedelta | str) -> float:
    try:
        seconds = retention(period)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The period cannot be {period!r:.80}: {error}.") from None
    if not MINUTE <= seconds <= _LONGEST_PERIOD:
        raise InvalidRequest(f"The period must be from a minute to 31 days, not {period!r}.")
    return seconds


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _by_error(failures: Iterable[Finding]) -> Iterator[Finding]:
    """One outage fails tasks of many names, so the task's is taken out of the cause."""
    for failure in failures:
        if of_task := _TASK_FAILED.fullmatch(failure.cause):
            yield failure._replace(cause=of_task[2], task_id=of_task[1])
        elif failure.cause not in (CANCELLED, MARKED_FAILED):
            yield failure._replace(cause=failure.cause or "The run failed.")


def _grouped(kind: str, findings: Iterable[Finding]) -> list[Concern]:
    """The largest group first."""
    groups: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: -finding.since):
        key = _VARYING.sub("0", finding.cause[:_LONGEST_CAUSE]) if kind == "failed" else finding.cause
        # Held runs are released by DAG.
        groups.setdefault(finding.dag_id if kind == "held" else key, []).append(finding)
    concerns = [
        Concern(
            hashlib.blake2b(mask(f"{kind} {key}").encode(errors="replace"), digest_size=8).hexdigest(),
            kind,
            mask(group[0].cause)[:_LONGEST_CAUSE],
            sum(one.amount for one in group),
            any(one.more for one in group),
            moment_if(group[-1].since),
            moment_if(group[0].since),
            [Affected(one.dag_id, one.run_id, one.task_id) for one in group if one.dag_id],
        )
        for key, group in groups.items()
    ]
    return sorted(concerns, key=lambda concern: -concern.count)


def _matches(concern: Concern, words: list[str]) -> bool:
    if not words:
        return True
    text = " ".join((concern.kind, concern.cause, *(name for one in concern.affected for name in one if name))).lower()
    return all(word in text for word in words)
