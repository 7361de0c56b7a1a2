"""The base of all sensors: modes, time limits, back-off and what an error means."""

from collections.abc import Callable, Coroutine, Sequence
from datetime import datetime, timedelta
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, Unpack

from aioflow.exceptions import (
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTimeout,
    DagDefinitionError,
)
from aioflow.model.arguments import LONGEST, aware
from aioflow.model.dialect import NATIVE
from aioflow.model.host import on_loop, overridable
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.runtime.attempt import drive
from aioflow.model.runtime.checks import Answer, NotYet, Outage, Pace, Watch, Watcher, ask, shared_pace
from aioflow.model.runtime.context import instance_of
from aioflow.model.runtime.invoke import awaitable, call
from aioflow.model.runtime.triggers import check_execution_timeout, try_deadline
from aioflow.model.runtime.waits import Park, Wait
from aioflow.model.support.tracebacks import format_error, summarise

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance

DEFAULT_TIMEOUT = timedelta(days=7)

_NOT_CHECKED = NotYet("not checked yet")

S = TypeVar("S", bound="type[BaseSensor]")


class PokeReturnValue:
    """What `poke` returns to leave a value in XCom."""

    __slots__ = ("is_done", "xcom_value")

    def __init__(self, is_done: bool, xcom_value: Any = None) -> None:
        self.is_done = is_done
        self.xcom_value = xcom_value

    def __bool__(self) -> bool:
        return bool(self.is_done)


class AirflowRescheduleException(Park):
    """Raise this in any task to have `execute` called again at that time, within the same try."""

    def __init__(self, reschedule_date: datetime) -> None:
        self.reschedule_date = aware("reschedule_date", reschedule_date)
        super().__init__(Wait("the time that it asked for", "time", self.reschedule_date.timestamp(), checks=1))


def _built_in(cls: type) -> bool:
    return cls.__module__.startswith("aioflow.")


def _stays_in_its_thread(function: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    """Like `dual`, but a blocking caller's `def poke` runs in the caller's thread, with no second one to wait for."""

    def execute(self: Any, context: Any) -> Any:
        return function(self, context) if on_loop() else drive(function(self, context))

    return awaitable(execute)


class BaseSensor(BaseOperator):
    """A task that waits until `poke`, which may be `def` or `async def`, returns something true.

    `BaseSensorOperator` is another name for it. Every sensor takes these arguments:

    - `mode`: "reschedule" parks the task between checks, and each check gets a fresh copy of the operator. "poke" keeps
      the coroutine, `self` and its pool slot. Built-in sensors default to the first, and subclasses of this to the
      second. `deferrable` also parks, as `deferred`.
    - `poke_interval`: the pause between checks: 30 s, or 60 s in an Airflow file.
    - `timeout`: 7 days, or none for a sensor that waits for a time. It counts from the first check, across retries and
      restarts. The sensor then checks once more, and fails with no retry. None is no limit.
    - `execution_timeout`: bounds each try, parked or not, and is retried. Only this stops a check that hangs.
    - `exponential_backoff`: each pause is as long as the wait so far, from `poke_interval` up to `max_wait`.
    - `jitter`: each pause varies by up to this share, either way.
    - `soft_fail`: a timeout or `AirflowFailException` skips the task. With `never_fail`, any error does.
    - `silent_fail`: an error in a check counts as "not yet".

    In a native DAG, a refused connection, a 429, a 5xx or a database that is down is "not yet" too. The log of a parked
    try has its first check and its last.
    """

    ui_color = "#e6f1f2"
    valid_modes: Sequence[str] = ("poke", "reschedule")
    mode = "poke"
    timeout: float = DEFAULT_TIMEOUT.total_seconds()
    soft_fail = False
    silent_fail = False
    never_fail = False
    exponential_backoff = False
    max_wait: timedelta | None = None
    jitter: float = 0
    deferrable = False
    _poke_interval: float | None = None
    _waits_until: float | None = None
    _only_polls: ClassVar[bool] = False

    def __init__(
        self,
        *,
        poke_interval: timedelta | float | None = None,
        timeout: timedelta | float | None = DEFAULT_TIMEOUT,
        mode: str | None = None,
        soft_fail: bool = False,
        silent_fail: bool = False,
        never_fail: bool = False,
        exponential_backoff: bool = False,
        max_wait: timedelta | float | None = None,
        jitter: float | None = None,
        deferrable: bool = False,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        if mode is not None and mode not in self.valid_modes:
            raise self.refusal(f"has mode={mode!r}. Use {' or '.join(map(repr, self.valid_modes))}.")
        if soft_fail and never_fail:
            raise self.refusal(
                "has both soft_fail and never_fail. Keep one: never_fail covers all that soft_fail does."
            )
        if jitter is not None and not (isinstance(jitter, int | float) and 0 <= jitter < 1):
            raise self.refusal(f"has jitter={jitter!r}. Give the share by which a pause may vary, from 0 to below 1.")
        # Only what was given is set, since the instance is copied for every check.
        if poke_interval is not None:
            self._poke_interval = self.seconds("poke_interval", poke_interval)
        if timeout is not DEFAULT_TIMEOUT:
            self.timeout = inf if timeout is None else self.seconds("timeout", timeout)
        if max_wait is not None:
            self.max_wait = timedelta(seconds=min(self.seconds("max_wait", max_wait), LONGEST))
        if mode is not None:
            self.mode = mode
        if jitter is not None:
            self.jitter = jitter
        for name, given in (
            ("soft_fail", soft_fail),
            ("silent_fail", silent_fail),
            ("never_fail", never_fail),
            ("exponential_backoff", exponential_backoff),
            ("deferrable", deferrable),
        ):
            if given:
                setattr(self, name, True)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A user's class may keep state in `self`, which parking would lose.
        if not any("mode" in vars(base) for base in cls.__mro__ if not _built_in(base)):
            cls.mode = "reschedule" if _built_in(cls) else "poke"
        # A base class's `plan_wait` or `watch` describes its own `poke`, and not an override of it.
        nearest = next(vars(base) for base in cls.__mro__ if {"poke", "plan_wait", "watch"} & vars(base).keys())
        cls._only_polls = "plan_wait" not in nearest and "watch" not in nearest

    @property
    def poke_interval(self) -> float:
        if self._poke_interval is not None:
            return self._poke_interval
        return (NATIVE if self._dag is None else self._dag.dialect).poke_interval

    @poke_interval.setter
    def poke_interval(self, value: timedelta | float) -> None:
        self._poke_interval = value.total_seconds() if isinstance(value, timedelta) else value

    @property
    def reschedule(self) -> bool:
        return self.mode == "reschedule"

    @property
    def pace(self) -> Pace:
        longest = self.max_wait.total_seconds() if self.max_wait else inf
        return shared_pace(min(self.poke_interval, LONGEST), self.exponential_backoff, longest, self.jitter)

    def poke(self, context: Any) -> Any:
        """Check once. Return something true, a `PokeReturnValue`, or `NotYet("why")`."""
        raise NotImplementedError(f"{type(self).__name__} must define poke(self, context).")

    def plan_wait(self, wait: Wait, context: Any) -> None:
        """Say what is waited for, and what wakes the task, where that is better than polling."""

    def refusal(self, problem: str) -> DagDefinitionError:
        return DagDefinitionError(f"Sensor {self.task_id!r} {problem}")

    def seconds(self, name: str, value: object) -> float:
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
            raise self.refusal(f"has {name}={value!r}. Give a timedelta or a number of seconds, not below zero.")
        return seconds

    @_stays_in_its_thread
    async def execute(self, context: Any) -> Any:
        ti = instance_of(context, self)
        parks = (self.deferrable or self.reschedule) and ti.can_park
        began = ti.first_started_at or ti.started_at
        if ti.task is not self:
            # Another task's code runs it by hand, and parking would run that code again from its start.
            parks, began, context = False, ti.host.now(), context or ti.context
            self._dag = self._dag or ti.task.dag
        deadline = began + ti.held_for + self.timeout if self.timeout < LONGEST else inf
        try_ends = try_deadline(ti)
        limit = deadline if try_ends is None else min(deadline, try_ends)
        if limit != inf:
            self._waits_until = limit
        answer = None if ti.wait is None else ti.wait.answer
        while True:
            asked_at = answer.asked_at if type(answer) is Answer else ti.host.now()
            try:
                result = await self._check(ti, context, answer)
                if result:
                    return result.xcom_value if isinstance(result, PokeReturnValue) else None
            except (Exception, AirflowTaskTimeout) as error:
                result = self._tolerate(ti, error)
            wait = Wait(type(self).__name__, deadline=None if limit == inf else limit, deferred=self.deferrable)
            wait.due = self._next_due(ti, began)
            try:
                self._plan(ti, wait, context, answer)
            except Exception as error:
                result = self._tolerate(ti, error)
            wait.last_answer = result.reason if type(result) is NotYet else "not yet"
            wait.checks = 0 if result is _NOT_CHECKED else 1
            if wait.checks and asked_at >= limit:
                self._time_out(ti, wait, asked_at, deadline)
            if parks:
                raise Park(wait)
            wait.since = ti.started_at
            answer = await call(ti, self._hold, ti, wait)

    async def _check(self, ti: "TaskInstance", context: Any, answer: Any) -> Any:
        return await call(ti, self.poke, context)

    def _plan(self, ti: "TaskInstance", wait: Wait, context: Any, answer: Any) -> None:
        if not self._only_polls:
            self.plan_wait(wait, context)

    def _next_due(self, ti: "TaskInstance", began: float) -> float:
        pace, now = self.pace, ti.host.now()
        return now + pace.vary(pace.pause(now - began))

    async def _hold(self, ti: "TaskInstance", wait: Wait) -> Answer | None:
        host = ti.host
        with host.idle(ti):
            if holder := host.service(Watcher).holder:
                return await holder.hold(wait)
            if wait.due is None:
                wait.due = self._next_due(ti, ti.started_at)
            await host.sleep(max(0, (wait.wake_at or 0) - host.now()))
        return None

    def _tolerate(self, ti: "TaskInstance", error: BaseException) -> NotYet:
        """Turn an error in a check into `NotYet` if the sensor tolerates it, or else raise."""
        final = isinstance(error, AirflowSensorTimeout | AirflowTaskTimeout | AirflowFailException)
        if isinstance(error, AirflowSkipException):
            raise error
        if isinstance(error, Outage) and self.dag.dialect.sensors_tolerate_outages:
            return NotYet(str(error))
        if self.silent_fail and not final:
            ti.log.error("The check failed, which silent_fail takes as not yet:\n%s", format_error(error))
            return NotYet(summarise(error)[:200])
        if self.never_fail or (self.soft_fail and final):
            raise AirflowSkipException(summarise(error)) from error
        raise error

    def _time_out(self, ti: "TaskInstance", wait: Wait, asked_at: float, deadline: float) -> None:
        if wait.deadline != deadline:
            check_execution_timeout(ti, asked_at)
        message = (
            f"Timed out after {self.timeout:g} seconds of waiting for {wait.what}. Last answer: {wait.last_answer}"
        )
        raise AirflowSkipException(message) if self.soft_fail or self.never_fail else AirflowSensorTimeout(message)


class SharedSensor(BaseSensor):
    """A sensor whose waits are checked many at a time. A subclass defines `watch`, and often `judge`.

    A subclass that overrides `poke`, or that runs in a worker process, asks for itself and shares nothing.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # One that is written for shared checks keeps no state between them.
        if "watch" in vars(cls) and "mode" not in vars(cls):
            cls.mode = "reschedule"
        super().__init_subclass__(**kwargs)

    def watch(self, context: Any) -> Watch:
        """Name the check, and this wait's key in it. It runs on the loop, so it must not block."""
        raise NotImplementedError(f"{type(self).__name__} must define watch(self, context).")

    @overridable
    async def judge(self, answer: Any, context: Any) -> Any:
        """Say what the check's answer means, as `poke` would. By default the wait is over, and it is the XCom."""
        return PokeReturnValue(True, answer)

    @overridable
    async def poke(self, context: Any) -> Any:
        """Ask about this wait alone."""
        ti = instance_of(context, self)
        watch = self.watch(context)
        check, key = watch.check, watch.key
        value = (await ask(check, ti.host, [key])).get(key, check.absent)
        if type(value) is NotYet and value.again_at is not None:
            await ti.host.sleep(max(0, value.again_at - ti.host.now()))
            value = (await ask(check, ti.host, [key])).get(key, check.absent)
        value = watch.screened(value)
        if isinstance(value, Exception):
            raise value
        return await self._judged(ti, value, context)

    async def _check(self, ti: "TaskInstance", context: Any, answer: Any) -> Any:
        if type(answer) is Answer:
            return await self._judged(ti, answer.result(), context)
        return _NOT_CHECKED if self._shares(ti) else await call(ti, self.poke, context)

    async def _judged(self, ti: "TaskInstance", value: Any, context: Any) -> Any:
        return value if type(value) is NotYet else await call(ti, self.judge, value, context)

    def _plan(self, ti: "TaskInstance", wait: Wait, context: Any, answer: Any) -> None:
        if self._shares(ti):
            watch = self.watch(context).for_wait(self.pace, self.dag.dialect.sensors_tolerate_outages)
            wait.watch, wait.due = watch, answer.next_at if type(answer) is Answer else None
            wait.kind, wait.what = watch.check.kind, watch.check.describe(watch.key)

    def _shares(self, ti: "TaskInstance") -> bool:
        return not self._only_polls and ti.host.service(Watcher).holder is not None


def poke_mode_only(cls: S) -> S:
    """Mark a sensor class that keeps state in `self`, so that `mode="reschedule"` is refused."""
    cls.mode, cls.valid_modes = "poke", ("poke",)
    return cls


BaseSensorOperator = BaseSensor
