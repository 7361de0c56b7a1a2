"""Operators that choose which of their children run."""

from collections.abc import Collection, Iterable
from datetime import datetime, time
from enum import IntEnum
from functools import partial
from typing import Any, Unpack, cast

from aioflow.exceptions import AirflowException, DagDefinitionError
from aioflow.model.arguments import as_list
from aioflow.model.dag import DAG
from aioflow.model.graph import walks as graph
from aioflow.model.host import is_async, overridable, running
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.runtime.context import instance_of
from aioflow.model.runtime.invoke import awaitable, invoke, then
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.schedules.schedule import following
from aioflow.model.schedules.timetable import Bounds, Slot
from aioflow.model.states import RunType
from aioflow.model.support.names import hint

Choice = str | Iterable[str] | None


class SkipMixin:
    """Lets an operator skip tasks below it. They are skipped in the commit that ends its try."""

    def skip(self, *args: Any, tasks: Iterable[Any] | None = None, **ignored: Any) -> None:
        """Skip these tasks or task ids: `skip(ti, tasks)`, or `skip(dag_run, logical_date, tasks)`."""
        ti = running.get() or (args[0] if args and isinstance(args[0], TaskInstance) else None)
        if ti is None:
            raise AirflowException("Tasks can only be skipped from inside a running task.")
        ids = [getattr(task, "task_id", task) for task in (args[:3][-1] if tasks is None else tasks)]
        if ti.map_index >= 0 and not ti.task.dag.dialect.mapped_tasks_skip_whole_ones:
            ids = [name for name in ids if _skips_by_index(ti.task, name)]
        if ids:
            ti.log.info("Skipping %s", ", ".join(ids[:20]) + (f" and {len(ids) - 20} more" if len(ids) > 20 else ""))
            ti.add_effects(skip=(*ti.effects.skip, *ids))

    def skip_all_except(self, ti: TaskInstance, branch_task_ids: Choice) -> list[str]:
        """Skip the children that are neither chosen nor below a chosen task, and give their ids."""
        tasks = ti.task.dag.task_dict
        chosen = _chosen_ids(ti.task.dag, branch_task_ids)
        unchosen = ti.task.downstream_task_ids - chosen
        joins = {task_id for task_id in unchosen if len(tasks[task_id].upstream_task_ids) > 1}
        below = graph.relatives(tasks, chosen, upstream=False)
        while joins and (task_id := next(below, None)):
            joins.discard(task_id)
            unchosen.discard(task_id)
        skipped = sorted(unchosen)
        self.skip(ti, skipped)
        return skipped

    def _result_to_store(self, ti: TaskInstance, result: Any, skipped: Collection[Any]) -> Any:
        stored = not skipped or ti.map_index >= 0 or ti.task.dag.dialect.skipping_branch_stores_result
        return result if stored else None


def _skips_by_index(task: BaseOperator, task_id: str) -> bool:
    other = task.dag.task_dict.get(task_id)
    if other is None or other.expansion is None:
        return False
    in_one_group = other.expansion is task.expansion
    return in_one_group or (task.dag.dialect.mapped_tasks_skip_by_index and task_id in task.downstream_task_ids)


def _chosen_ids(dag: DAG, choice: Any) -> set[str]:
    names = list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else as_list(choice)
    chosen: set[str] = set()
    for name in names:
        if not isinstance(name, str):
            raise AirflowException(f"A branch must return a task id, a list of them or None, but it gave {name!r}.")
        if name in dag.task_group_dict:
            chosen.update(task.task_id for task in dag.task_group_dict[name].roots)
        elif name in dag.task_dict:
            chosen.add(name)
        else:
            prefixed = [task_id for task_id in dag.task_dict if task_id.endswith(f".{name}")]
            advice = f" In a group, use the full id: {prefixed[0]!r}." if prefixed else hint(name, dag.task_dict)
            raise AirflowException(f"The branch chose {name!r}, but DAG {dag.dag_id!r} has no such task.{advice}")
    return chosen


class BranchMixIn(SkipMixin):
    def do_branch(self, context: Any, branches_to_execute: Choice) -> Any:
        """Follow the chosen children, and give the value that the task should return."""
        ti, choice = instance_of(context, cast("BaseOperator", self)), branches_to_execute
        if isinstance(choice, Iterable) and not isinstance(choice, Collection):
            choice = list(choice)
        return self._result_to_store(ti, choice, self.skip_all_except(ti, choice))


class BaseBranchOperator(BaseOperator, BranchMixIn):
    """Subclass this and write `choose_branch(self, context)`, as `async def` or `def`."""

    @classmethod
    def instances_run_async(cls, arguments: Any) -> bool:
        return is_async(cls.choose_branch if cls.execute is BaseBranchOperator.execute else cls.execute)

    def choose_branch(self, context: Any) -> Any:
        """Give the id of the task or group to follow, a list of ids, or None."""
        raise NotImplementedError(f"{self.task_type} must define choose_branch(self, context).")

    @awaitable
    def execute(self, context: Any) -> Any:
        return then(invoke(self.choose_branch, context), partial(self.do_branch, context))


class LatestOnlyOperator(BaseBranchOperator):
    """Skips its children in a scheduled run that a later interval has overtaken. Other runs go on."""

    ui_color = "#e9ffdb"

    @overridable
    async def choose_branch(self, context: Any) -> list[str]:
        ti = instance_of(context, self)
        return sorted(self.downstream_task_ids) if await _is_latest(self.dag, ti) else []


async def _is_latest(dag: DAG, ti: TaskInstance) -> bool:
    run, now = ti.run, ti.host.now()
    if run.run_type == RunType.MANUAL:
        return True
    if name := run.schedule:
        return bool(await ti.host.request("is_latest_tick", name=name, tick=run.logical_date))
    this = Slot(run.interval_start, run.interval_end, run.run_after)
    later = following(dag.timetable, this, Bounds(run.interval_start, None, catchup=True), now)
    return later is None or now < later.end


class WeekDay(IntEnum):
    """The days, for `week_day`. Their names work too."""

    MONDAY = 1
    TUESDAY = 2
    WEDNESDAY = 3
    THURSDAY = 4
    FRIDAY = 5
    SATURDAY = 6
    SUNDAY = 7

    @classmethod
    def validate_week_day(cls, week_day: Any) -> set["WeekDay"]:
        """One day or several, by name in any letter case or as members."""
        days = set()
        for day in [week_day] if isinstance(week_day, str | int) else week_day:
            if not isinstance(day, cls) and str(day).upper() not in cls.__members__:
                advice = hint(day, map(str.title, cls.__members__)) or " Use a name such as 'Monday'."
                raise DagDefinitionError(f"{day!r} is not a day of the week.{advice}")
            days.add(day if isinstance(day, cls) else cls[str(day).upper()])
        return days


class _CalendarBranch(BaseBranchOperator):
    use_task_logical_date: bool

    def __init__(
        self, *, follow_task_ids_if_true: Choice, follow_task_ids_if_false: Choice, **kwargs: Unpack[OperatorOptions]
    ) -> None:
        super().__init__(**kwargs)
        self.follow_task_ids_if_true = follow_task_ids_if_true
        self.follow_task_ids_if_false = follow_task_ids_if_false

    def holds_at(self, moment: datetime) -> bool:
        raise NotImplementedError

    @overridable
    async def choose_branch(self, context: Any) -> Choice:
        ti = instance_of(context, self)
        seconds = ti.run.logical_date if self.use_task_logical_date else ti.host.now()
        holds = self.holds_at(datetime.fromtimestamp(seconds, self.dag.timezone))
        return self.follow_task_ids_if_true if holds else self.follow_task_ids_if_false


class BranchDayOfWeekOperator(_CalendarBranch):
    """Chooses by the day of the week in the DAG's time zone: today's, or the logical date's."""

    def __init__(
        self, *, week_day: Any, use_task_logical_date: bool = False, use_task_execution_day: bool = False, **kwargs: Any
    ) -> None:
        self.week_day = week_day
        self._days = WeekDay.validate_week_day(week_day)
        super().__init__(**kwargs)
        self.use_task_logical_date = use_task_logical_date or use_task_execution_day

    def holds_at(self, moment: datetime) -> bool:
        return moment.isoweekday() in self._days


class BranchDateTimeOperator(_CalendarBranch):
    """Chooses by whether now, or the logical date, lies between two bounds. Times of day may span midnight."""

    def __init__(
        self,
        *,
        target_lower: datetime | time | None,
        target_upper: datetime | time | None,
        use_task_logical_date: bool = False,
        use_task_execution_date: bool = False,
        **kwargs: Any,
    ) -> None:
        if target_lower is None and target_upper is None:
            raise DagDefinitionError("BranchDateTimeOperator needs target_lower, target_upper or both.")
        super().__init__(**kwargs)
        self.target_lower, self.target_upper = target_lower, target_upper
        self.use_task_logical_date = use_task_logical_date or use_task_execution_date

    def holds_at(self, moment: datetime) -> bool:
        lower, upper = (_on_day_of(moment, bound) for bound in (self.target_lower, self.target_upper))
        if lower and upper and upper < lower and isinstance(self.target_upper, time):
            return moment >= lower or (isinstance(self.target_lower, time) and moment <= upper)
        return (lower is None or lower <= moment) and (upper is None or moment <= upper)


def _on_day_of(moment: datetime, bound: datetime | time | None) -> datetime | None:
    if isinstance(bound, time):
        bound = datetime.combine(moment.astimezone(bound.tzinfo or moment.tzinfo).date(), bound)
    return bound if bound is None or bound.tzinfo else bound.replace(tzinfo=moment.tzinfo)
