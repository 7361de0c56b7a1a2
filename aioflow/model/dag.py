"""`DAG`: a set of tasks, their dependencies and their schedule."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, Unpack

from aioflow.exceptions import DagDefinitionError, DuplicateTaskIdFound, TaskNotFound
from aioflow.model import arguments as check
from aioflow.model import providers
from aioflow.model.arguments import Callbacks
from aioflow.model.dag_arguments import (
    OlderArguments,
    check_arguments,
    check_order_of_runs,
    checked,
    take_older,
    without_effect,
)
from aioflow.model.dag_param import DagParam
from aioflow.model.deadline import DeadlineAlert
from aioflow.model.describe import describe_dag
from aioflow.model.dialect import NATIVE, Dialect
from aioflow.model.graph import scope
from aioflow.model.graph import walks as graph
from aioflow.model.graph.edges import add_edge
from aioflow.model.graph.setup_teardown import check_setup
from aioflow.model.graph.task_group import TaskGroup
from aioflow.model.graph.text_edges import follow_results_in_text
from aioflow.model.limits.limit import Limit
from aioflow.model.operator import BaseOperator
from aioflow.model.params import ParamsDict
from aioflow.model.schedules.schedule import NOT_GIVEN, make_timetable
from aioflow.model.support.names import check_id, hint, split_number
from aioflow.model.templates.unrendered import refuse_unrendered
from aioflow.model.xcom_arg import is_return_value

if TYPE_CHECKING:
    import typing_extensions

    from aioflow.model.runtime.dag_test import DagTestResult
    from aioflow.model.taskflow import TaskDecorator

    # Only type checkers need the default, and they bring this module with them.
    Result = typing_extensions.TypeVar("Result", covariant=True, default=Any)
else:
    Result = TypeVar("Result", covariant=True)

MAX_TASKS = 250_000
_MOST_TASKS_HINTED = 100


class DAG(Generic[Result]):
    """A graph of tasks, with its schedule. For type checkers, `Result` is what `run.result()` gives.

    A task joins the DAG of the open `with` block, the one that it is given as `dag=`, or that of a task that it is
    joined to. A DAG has up to 250,000 tasks. An id has up to 250 letters, digits, `-`, `_` and `.`. A duration is a
    `timedelta` or seconds, and a date with no zone is in UTC.

    - `schedule`: None, a cron expression, a duration, assets, `NewFiles` or one of `aioflow.timetables`.
    - `start_date`, `end_date`: inclusive bounds of the logical date. With no `start_date`, the schedule begins when the
      DAG is first active. One that moves, such as `days_ago(2)`, keeps its first value while the DAG is active.
    - `catchup`: whether every missed interval runs, oldest first, or only the latest. It is on by default.
    - `params`: defaults for a run's `conf`, each a value or a `Param`.
    - `default_args`: arguments for every task. A group's win over them, and a task's own over those.
    - `max_active_runs`: without it, the scheduler keeps 16 runs going, and triggered runs have no limit.
    - `max_active_tasks`: its running tasks, over all runs. Once 10,000 wait for slots, its new runs stay `queued`.
      All that wait with one key of a `Limit` count as one.
    - `limits`: each `Limit` bounds its runs by key.
    - `dagrun_timeout`: counts from a run's start, and then stops its tasks and fails it. `fail_fast` does so at the
      first failed task.
    - `max_consecutive_failed_dag_runs`: pauses the DAG. Runs of named schedules do not count.
    - `on_success_callback`, `on_failure_callback`: get the context of the task that failed, or else of the last to end,
      with `reason`. Its `exception` is a `RemoteError`.
    - `sla_miss_callback`: gets `dag, task_list, blocking_task_list, slas, blocking_tis` when a task misses its `sla`.
    - `is_paused_upon_creation`: whether it is paused when an engine first sees it.
    - `description`, `doc_md`, `tags`, `dag_display_name`, `default_view`: how the web UI shows it.
    - `deadline`: a `DeadlineAlert`, or a list of them.
    - `pipelined`: a task starts before its upstream's end is on disk. That is faster, but after a crash a task may run
      again although its successor had begun.
    - `template_searchpath`: folders of template files, after the DAG file's own.
    - `user_defined_macros`, `user_defined_filters`: more names for templates. One may be an `async def`.
    - `render_template_as_native_obj`: templates give Python values, and text such as "12" becomes a number.

    An unknown argument or a bad value raises `DagDefinitionError` on its line. A cycle, or a parameter that nothing
    fills, raises it when the engine starts.
    """

    dialect: Dialect = NATIVE
    default_timezone: tzinfo = UTC
    """That of dates which are given with none."""
    decorated_types: ClassVar[Mapping[str | None, str]] = {}
    """The `task_type` of a decorated function, by decorator, where it is not its operator's name."""
    origin: Any = None
    """Where the loader found this DAG, so that a worker can load it too."""
    parent_dag: "DAG | None" = None
    """The DAG whose `SubDagOperator` runs this one."""
    access_control: Any = None
    plugin_macros: Mapping[str, Any] | None = None
    """The macros of its folder's plugins, by plugin."""
    allowed_run_types: Any = None

    def __class_getitem__(cls, _: object) -> type[Self]:
        # Called through an alias, the constructor would take `typing` for the DAG's file.
        return cls

    def __init__(
        self,
        dag_id: str,
        description: str | None = None,
        schedule: Any = NOT_GIVEN,
        *,
        start_date: datetime | str | None = None,
        end_date: datetime | str | None = None,
        catchup: bool | None = None,
        default_args: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        max_active_tasks: int | None = None,
        max_active_runs: int | None = None,
        limits: Sequence[Limit] | None = None,
        max_consecutive_failed_dag_runs: int = 0,
        dagrun_timeout: timedelta | float | None = None,
        deadline: DeadlineAlert | Sequence[DeadlineAlert] | None = None,
        fail_fast: bool = False,
        pipelined: bool = False,
        is_paused_upon_creation: bool | None = None,
        on_success_callback: Callbacks = None,
        on_failure_callback: Callbacks = None,
        sla_miss_callback: Callbacks = None,
        template_searchpath: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
        template_undefined: Any = None,
        user_defined_macros: Mapping[str, Any] | None = None,
        user_defined_filters: Mapping[str, Any] | None = None,
        jinja_environment_kwargs: Mapping[str, Any] | None = None,
        render_template_as_native_obj: bool = False,
        tags: Iterable[str] | None = None,
        doc_md: str | None = None,
        dag_display_name: str | None = None,
        owner_links: Mapping[str, str] | None = None,
        default_view: str | None = None,
        orientation: str = "LR",
        auto_register: bool = True,
        **older: Unpack[OlderArguments],
    ) -> None:
        """`older` takes Airflow's earlier spellings, such as `schedule_interval`."""
        self.dag_id = check_id("dag_id", dag_id)
        self.fileloc, self.lineno = _caller()
        self.description = description
        self.schedule = schedule
        self.start_date: datetime | None = start_date  # type: ignore[assignment]
        self.end_date: datetime | None = end_date  # type: ignore[assignment]
        self.catchup: bool = self.dialect.catchup if catchup is None else catchup
        self.default_args: dict[str, Any] = default_args or {}  # type: ignore[assignment]
        self.max_active_tasks = self.dialect.max_active_tasks if max_active_tasks is None else max_active_tasks
        self.max_active_runs = self.dialect.max_active_runs if max_active_runs is None else max_active_runs
        self.limits: Sequence[Limit] = limits or ()
        self.max_consecutive_failed_dag_runs = max_consecutive_failed_dag_runs
        self.dagrun_timeout: timedelta | None = dagrun_timeout  # type: ignore[assignment]
        self.deadline: list[DeadlineAlert] = deadline  # type: ignore[assignment]
        self.fail_fast = fail_fast
        self.pipelined = pipelined
        self.is_paused_upon_creation = is_paused_upon_creation
        self.on_success_callback = on_success_callback
        self.on_failure_callback = on_failure_callback
        self.sla_miss_callback = sla_miss_callback
        self.template_searchpath = _paths(template_searchpath)
        self.template_undefined = template_undefined
        self.user_defined_macros = user_defined_macros
        self.user_defined_filters = user_defined_filters
        self.jinja_environment_kwargs = jinja_environment_kwargs
        self.render_template_as_native_obj = render_template_as_native_obj
        self.tags: list[str] = tags or []  # type: ignore[assignment]
        self.doc_md = doc_md
        self.dag_display_name = dag_display_name or dag_id
        self.owner_links = dict(owner_links or {})
        self.default_view = default_view
        self.orientation = orientation
        self.auto_register = auto_register
        take_older(self, older, DAG_ARGUMENTS)

        self.timezone: tzinfo = self.default_timezone
        if first := start_date or (isinstance(default_args, Mapping) and default_args.get("start_date")):
            self.timezone = checked(
                self, functools.partial(check.aware, zone=self.timezone), "start_date", first
            ).tzinfo
        check_arguments(self)
        self.params = ParamsDict(params)
        self.params.update(self.default_args.pop("params", None) or {})

        self.task_dict: dict[str, BaseOperator] = {}
        self.task_group_dict: dict[str, TaskGroup] = {}
        self.task_group: TaskGroup = TaskGroup(None, dag=self)
        self.edge_info: dict[str, dict[str, dict[str, str]]] = {}
        self.jinja_environments: dict[object, Any] = {}
        self._last_numbers: dict[str, int] = {}
        self._weights: dict[str, int] | None = None
        self.known_undos: Mapping[str, Any] = {}
        self.timetable = make_timetable(self)
        if (dags := scope.collected.get()) is not None:
            dags.append(self)

    def __repr__(self) -> str:
        return f"<DAG: {self.dag_id}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "jinja_environments": {}}

    def __enter__(self) -> Self:
        scope.enter(scope.open_group(self) or self.task_group)
        return self

    def __exit__(self, *error: object) -> None:
        scope.leave()

    # Declaring

    def moment(self, name: str, value: Any) -> datetime:
        """A date that the DAG or one of its tasks was given, in UTC."""
        return check.moment(name, value, self.default_timezone)

    def uses_id(self, node_id: str) -> bool:
        return node_id in self.task_dict or node_id in self.task_group_dict

    def claim_id(self, node_id: str) -> None:
        if self.uses_id(node_id):
            kind = "task" if node_id in self.task_dict else "group"
            raise DuplicateTaskIdFound(
                f"DAG {self.dag_id!r} already has a {kind} with the id {node_id!r}. Give each task and group its own."
            )
        stem, number = split_number(node_id)
        if number > self._last_numbers.get(stem, 0):
            self._last_numbers[stem] = number

    def add_task(self, task: BaseOperator, group: TaskGroup | None = None) -> None:
        if task._dag is self:
            return
        group = group or scope.open_group(self) or self.task_group
        if task._dag is not None or group.dag is not self:
            other = task._dag or group.dag
            raise DagDefinitionError(
                f"Task {task.task_id!r} belongs to DAG {other.dag_id!r}, so it cannot join {self.dag_id!r}. "
                "Create a task for each DAG."
            )
        if len(self.task_dict) >= MAX_TASKS:
            raise DagDefinitionError(
                f"DAG {self.dag_id!r} is over the limit of {MAX_TASKS:,} tasks. "
                "Map one task over the items with .expand()."
            )
        self.claim_id(task.task_id)
        group._hold(task)
        task._dag = self
        self.task_dict[task.task_id] = task
        self._weights = None
        if self.start_date:
            task.start_date = max(self.start_date, task.start_date or self.start_date)
        if self.end_date:
            task.end_date = min(self.end_date, task.end_date or self.end_date)
        if (opened := scope.current.get()) and opened.block is not None and opened.group.dag is self:
            opened.block.add_task(task)

    def add_tasks(self, tasks: Iterable[BaseOperator]) -> None:
        for task in tasks:
            self.add_task(task)

    @property
    def task(self) -> "TaskDecorator[...]":
        """`@dag.task` is `@task` for this DAG, with no `with` block."""
        from aioflow.model.taskflow import task

        return functools.partial(task, dag=self)  # type: ignore[return-value]

    def set_dependency(self, upstream_task_id: str, downstream_task_id: str) -> None:
        add_edge(self.get_task(upstream_task_id), self.get_task(downstream_task_id))

    def set_edge_info(self, upstream_task_id: str, downstream_task_id: str, info: dict[str, str]) -> None:
        self.edge_info.setdefault(upstream_task_id, {})[downstream_task_id] = info

    def get_edge_info(self, upstream_task_id: str, downstream_task_id: str) -> dict[str, str]:
        return self.edge_info.get(upstream_task_id, {}).get(downstream_task_id, {})

    def param(self, name: str, default: Any = NOT_GIVEN) -> DagParam:
        """A value to pass to tasks, which a run's `conf` can override."""
        if default is not NOT_GIVEN:
            self.params[name] = default
        return DagParam(name)

    def add_result(self, xcom_arg: Any) -> Any:
        """Have `run.result()` and `run.results()` give what this task returns. Gives back its argument."""
        if not is_return_value(xcom_arg):
            raise DagDefinitionError(f"A DAG's result is all that a task returns, as in task.output, not {xcom_arg!r}.")
        xcom_arg.operator.returns_dag_result = True
        return xcom_arg

    def validate(self) -> None:
        """Check the finished DAG, including what was assigned to it or its tasks after their construction."""
        check_arguments(self)
        if not isinstance(self.params, ParamsDict):
            self.params = ParamsDict(self.params)
        self.params.check_defaults(all_needed=self.timetable.can_be_scheduled)
        self._weights = None
        for task in self.task_dict.values():
            task.validate_arguments()
            refuse_unrendered(task)
            if task.is_setup:
                check_setup(task)
        for group in self.task_group_dict.values():
            if group.expansion and group.parent_group and not group.parent_group.expansion:
                group.expansion.wire(group)
            if (loop := group.loop_group) and loop is group:
                loop.settle()
        for task in self.task_dict.values() if self.dialect.results_in_text_draw_edges else ():
            follow_results_in_text(task)
        graph.topological_order(self)
        graph.check_renames(self)
        check_order_of_runs(self)

    @property
    def warnings(self) -> list[str]:
        """What was declared but has no effect."""
        return without_effect(self)

    # Inspecting

    @property
    def tasks(self) -> list[BaseOperator]:
        return list(self.task_dict.values())

    @property
    def task_ids(self) -> list[str]:
        return list(self.task_dict)

    @property
    def task_count(self) -> int:
        return len(self.task_dict)

    @property
    def roots(self) -> list[BaseOperator]:
        """The tasks that have no upstream task."""
        return [task for task in self.task_dict.values() if not task.upstream_task_ids]

    @property
    def leaves(self) -> list[BaseOperator]:
        """The tasks that have no downstream task."""
        return [task for task in self.task_dict.values() if not task.downstream_task_ids]

    @property
    def teardowns(self) -> list[BaseOperator]:
        return [task for task in self.task_dict.values() if task.is_teardown]

    @property
    def is_subdag(self) -> bool:
        return self.parent_dag is not None

    @property
    def subdags(self) -> "list[DAG]":
        """The DAGs that its `SubDagOperator` tasks run, at any depth."""
        inner = [task.subdag for task in self.task_dict.values() if task.subdag is not None]
        return [each for dag in inner for each in (dag, *dag.subdags)]

    @property
    def owner(self) -> str:
        return ", ".join(sorted({str(task.owner) for task in self.task_dict.values()}))

    @property
    def folder(self) -> str:
        return os.path.dirname(self.fileloc)

    @property
    def schedule_interval(self) -> Any:
        if self.schedule is NOT_GIVEN:
            return timedelta(days=1) if self.dialect.daily_by_default else None
        return self.schedule

    def has_task(self, task_id: str) -> bool:
        return task_id in self.task_dict

    def has_task_group(self, task_group_id: str) -> bool:
        return task_group_id in self.task_group_dict

    def get_task(self, task_id: str) -> BaseOperator:
        """The task with this full id. Raises `TaskNotFound` if there is none."""
        if task_id not in self.task_dict:
            # Files that ask for each task before they make it would search the whole DAG for each.
            advice = hint(task_id, self.task_dict) if len(self.task_dict) <= _MOST_TASKS_HINTED else ""
            raise TaskNotFound(f"DAG {self.dag_id!r} has no task {task_id!r}.{advice}")
        return self.task_dict[task_id]

    def topological_sort(self) -> Sequence[BaseOperator]:
        """All tasks, each after those upstream of it."""
        return tuple(graph.topological_order(self))

    def priority_weights(self) -> Mapping[str, int]:
        """Every task's `priority_weight_total`."""
        if self._weights is None:
            self._weights = graph.priority_weights(self)
        return self._weights

    def callbacks_for(self, kind: str) -> list[Callable[..., Any]]:
        """`kind` is success, failure or sla_miss."""
        return check.as_list(self.sla_miss_callback if kind == "sla_miss" else getattr(self, f"on_{kind}_callback"))

    def describe(self) -> dict[str, Any]:
        """The DAG's structure as plain JSON."""
        return describe_dag(self)

    def get_template_env(self) -> Any:
        from aioflow.model.templates.jinja import environment_for

        return environment_for(self)

    def test(
        self,
        logical_date: datetime | None = None,
        run_conf: Mapping[str, Any] | None = None,
        *,
        execution_date: datetime | None = None,
        partition_key: str | None = None,
        **options: Any,
    ) -> "DagTestResult":
        """Run the DAG once, on a temporary engine that gets `options`. On a loop, await this."""
        date = logical_date or execution_date
        result: DagTestResult = providers.run_once(self, date, run_conf, partition_key, **options)
        return result


DAG_ARGUMENTS = frozenset({*inspect.signature(DAG).parameters, *OlderArguments.__annotations__} - {"older"})


def _caller() -> tuple[str, int]:
    """The file and line that are creating a DAG."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith("aioflow.")
        or (frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), DAG))
    ):
        frame = frame.f_back
    return os.path.abspath(frame.f_code.co_filename), frame.f_lineno


def _paths(given: Any) -> list[str] | None:
    if given is None:
        return None
    return [os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]
