"""`ti`: one try of one task, as its own code sees it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from uuid import UUID, uuid5

from aioflow.exceptions import AirflowFailException, UnstorableValue
from aioflow.model.dag_run import DagRun, TaskSummary, moment, moment_if_set, previous_instance, task_url
from aioflow.model.host import Host, RunData
from aioflow.model.runtime import stored_runs, xcoms
from aioflow.model.runtime.context import Context, DictContext
from aioflow.model.runtime.effects import NO_EFFECTS, Effects
from aioflow.model.runtime.member_states import TaskInstanceState, as_member
from aioflow.model.runtime.pending import Pending, settle
from aioflow.model.runtime.task_log import TryLogger
from aioflow.model.runtime.waits import Wait
from aioflow.model.support.names import iteration_id
from aioflow.model.templates.quoting import template_openings
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.model.durable.calls import Journal
    from aioflow.model.loop import LoopDecision
    from aioflow.model.operator import BaseOperator
    from aioflow.model.runtime.human_input import Replay
    from aioflow.model.runtime.iteration import LoopContext

_IDEMPOTENCY_NAMESPACE = UUID("6f1c7a52-93de-4b0c-8a37-5d2e41b9c0f4")
SHOWN = ("rendered", "map_index_name", "note", "triggered")
_LONGEST_NOTE = 1000
_TASK_ATTRIBUTES = frozenset({"pool", "pool_slots", "queue", "priority_weight", "executor_config", "task_display_name"})


class TaskInstanceKey(NamedTuple):
    dag_id: str
    task_id: str
    run_id: str
    try_number: int = 1
    map_index: int = -1


class TaskInstance:
    """`ti` in a task's context: one try, with its `dag_id`, `run_id`, `task_id`, `map_index` and `try_number`.

    If the try is being stopped and `stopping` is an `EngineStopped`, the task will run again after the restart. So a
    job that it can find again may be left running.
    """

    # One is made for every attempt, so what is seldom read has its default on the class.
    _state: str = "running"
    free_tries = 0
    """Earlier tries that used no retry: cleared or interrupted ones."""
    first_started_at = 0.0
    """When the first try since the last clearing began, if that is not this one."""
    ended_at = 0.0
    held_for = 0.0
    """Seconds for which a deploy has held the run during this try."""
    keyed_by_item = True
    generation = 0
    """How often its work has been undone."""
    stoppers: tuple[Callable[[], Any], ...] = ()
    """What runs after the operator's `on_kill`."""
    written_keys: frozenset[str] = frozenset()
    """The keys of the context that it has been given. Callbacks get these, and work the others out anew."""
    on_push: Callable[[str, str], None] | None = None
    """Shows an XCom, by its key and stored text, to other tasks before the try ends."""
    remains: Any = None
    """What a try in another process left for its callbacks."""
    replay: "Replay | None" = None
    """What people have answered to `request_input` in this try."""
    last_success: Pending | None = None
    """The latest earlier run that succeeded, which several keys of the context read."""
    runs_triggered = 0
    journal: "Journal | None" = None
    """Its durable calls, once it has made one."""
    open_resources: Sequence[str] = ()
    """The names of the `per_attempt` resources that its function holds."""
    published = 0
    untrusted_openings: frozenset[str] = frozenset()
    """Where those values would begin a template, if they were rendered."""
    untrusted_arguments: frozenset[str] = frozenset()
    """The untrusted arguments of this mapped instance."""
    untrusted_fields: frozenset[str] = frozenset()
    """The template fields that were rendered from such values."""
    loop: "LoopContext | None" = None
    loop_decision: "LoopDecision | None" = None
    """Set on a loop's gate once `until` has answered."""
    test_mode = False
    can_park = True
    _dag_run: DagRun | None = None

    def __init__(
        self, task: "BaseOperator", run: RunData, host: Host, map_index: int, try_number: int, started_at: float
    ) -> None:
        self.task: BaseOperator = task
        self.declared = task
        """Its task without this try's arguments."""
        self.run: RunData = run
        self.host = host
        self.map_index = map_index
        self.try_number: int = try_number
        self.started_at = started_at
        self.pushed: dict[str, str] = {}
        self.handle: Any = None
        """The runner's own record of the attempt."""
        self.wait: Wait | None = None
        """The wait that this call of `execute` resumes from, if the try has parked."""
        self.preparing = False
        """Its arguments are being filled in, and its own code has not begun."""
        self.completed = False
        """Its code has run to its end. If it had been told to stop, it is no success, but there is work to undo."""
        self.shown: dict[str, Any] | None = None
        """What people see of the try in `TaskInfo.notes`. The engine acts on none of it."""
        self.context_values: dict[str, Any] | None = None
        """What the context has worked out or been given. It lives here so that `ti` and its context form no cycle."""
        self.effects: Effects = NO_EFFECTS
        self.stopping: BaseException | None = None
        """Why the engine is stopping this attempt."""
        self.finishers: tuple[Callable[[], Any], ...] = ()
        self.calls: list[Any] | None = None
        """Calls of hooks on the loop that may not have been awaited."""
        self.unfinished_line: bytearray | None = None
        """Printed text that still waits for its newline."""
        self.leaving: BaseException | None = None
        """The park that it has raised. Durable calls on the way out raise that too, and start nothing."""
        self.untrusted_reads = 0
        """How often this attempt has read an untrusted value. The guard compares it around a call."""
        if task.loop_group is not None:
            task.loop_group.enter(self)

    def shed(self) -> None:
        """Drop an ended try's values. Each timer or socket that its code made still refers to it, even if cancelled."""
        self.task, self.pushed = self.declared, {}
        self.context_values = self.stopping = None

    def __repr__(self) -> str:
        index = f" map_index={self.map_index}" if self.map_index >= 0 else ""
        return f"<TaskInstance: {self.dag_id}.{self.task_id} {self.run_id}{index} [{self._state}]>"

    @property
    def state(self) -> str:
        return as_member(TaskInstanceState, self._state, self.task.dag.dialect)

    @state.setter
    def state(self, state: str) -> None:
        self._state = state

    @property
    def context(self) -> Context:
        return Context(self) if self.task.dag.dialect.legacy_context else DictContext(self)

    @property
    def task_id(self) -> str:
        return self.task.task_id

    @property
    def dag_id(self) -> str:
        return self.run.dag_id

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @property
    def key(self) -> TaskInstanceKey:
        return TaskInstanceKey(self.dag_id, self.task_id, self.run_id, self.try_number, self.map_index)

    @property
    def idempotency_key(self) -> str:
        """A UUID that every attempt at this task instance shares, and no other instance has."""
        return str(uuid5(_IDEMPOTENCY_NAMESPACE, codec.to_json([self.dag_id, self.run_id, *self.identity])))

    @property
    def identity(self) -> tuple[Any, ...]:
        """What names this instance's work in its run. It survives a rename, but not another item or an undo."""
        if self.task.undoes:
            return "undo of", self.task.undoes
        return (*self._identity(), f"again {self.generation}") if self.generation else self._identity()

    def _identity(self) -> tuple[Any, ...]:
        task = self.task
        if task.step_identity is not None:
            return task.step_identity
        task_id = self.run.facts.original_ids.get(task.task_id, task.task_id)
        identity = task_id if task.loop_group is None else iteration_id(task_id, task.loop_iteration), self.map_index
        if task.expansion is None or self.map_index < 0 or not self.keyed_by_item:
            return identity
        return *identity, task.expansion.item_fingerprint(self)

    @property
    def note(self) -> str | None:
        """A remark for people, as in Airflow."""
        return (self.shown or {}).get("note")

    @note.setter
    def note(self, text: object) -> None:
        self.show("note", None if text is None else str(text)[:_LONGEST_NOTE])

    @property
    def dag_run(self) -> DagRun:
        if self._dag_run is None:
            self._dag_run = DagRun(self.run, self.host, self.task.dag)
        return self._dag_run

    @property
    def max_tries(self) -> int:
        """The number of the last try that is followed by a retry."""
        return int(self.task.retries or 0) + self.free_tries

    @property
    def prev_attempted_tries(self) -> int:
        return self.try_number

    @property
    def next_try_number(self) -> int:
        return self.try_number + 1

    @property
    def logical_date(self) -> datetime:
        return moment(self.run.logical_date)

    execution_date = logical_date

    @property
    def start_date(self) -> datetime | None:
        return moment_if_set(self.started_at)

    @property
    def end_date(self) -> datetime | None:
        return moment_if_set(self.ended_at)

    @property
    def duration(self) -> float | None:
        return self.ended_at - self.started_at if self.ended_at and self.started_at else None

    @property
    def operator(self) -> str:
        return self.task.task_type

    operator_name = operator

    @property
    def is_mapped(self) -> bool:
        return self.task.expansion is not None

    @property
    def rendered_map_index(self) -> str | None:
        """What `map_index_template` gave. It is rendered when the try ends, so this is for callbacks."""
        return (self.shown or {}).get("map_index_name")

    @property
    def hostname(self) -> str:
        import socket

        return socket.gethostname()

    @property
    def log_url(self) -> str:
        """The log's page in the web UI, under the engine's `base_url`."""
        return task_url(self.host, self.run, self.task.stored_id, self.map_index)

    # Tasks are marked on the page that shows their log.
    mark_success_url = log_url

    @property
    def log(self) -> logging.Logger:
        """A logger for this try's log, which keeps up to 64 MB and masks secrets."""
        return TryLogger(self)

    get_dagrun_state = staticmethod(stored_runs.get_dagrun_state)
    get_dr_count = staticmethod(stored_runs.get_dr_count)
    get_ti_count = staticmethod(stored_runs.get_ti_count)
    get_task_states = staticmethod(stored_runs.get_task_states)

    def get_dagrun(self) -> DagRun:
        return self.dag_run

    def get_template_context(self) -> Context:
        return self.context

    def render_templates(self, context: Any = None, jinja_env: Any = None) -> "BaseOperator":
        """Render the task's fields again, as after a `pre_execute` that has changed them."""
        task = self.task
        # Where rendering has failed, a callback holds the declared task, which all runs share.
        if task is task.dag.task_dict.get(task.task_id):
            return task.prepare(self)
        self.refuse_untrusted_template("A field", repr([getattr(task, name) for name in task.template_fields]))
        task.render_template_fields(self.context if context is None else context, jinja_env)
        return task

    def get_previous_dagrun(self, state: str | None = None) -> Any:
        return self.dag_run.get_previous_dagrun(state)

    def get_previous_ti(self, state: str | None = None) -> Any:
        """This task in the latest earlier run, or in the latest that has `state`. Await it in async code."""
        return self._of_previous(state, lambda found: found)

    previous_ti = property(get_previous_ti)
    previous_ti_success = property(lambda ti: ti.get_previous_ti("success"))
    previous_start_date_success = property(lambda ti: ti.get_previous_start_date("success"))

    def get_previous_start_date(self, state: str | None = None) -> Any:
        return self._of_previous(state, lambda found: found.start_date)

    def get_previous_execution_date(self, state: str | None = None) -> Any:
        return self._of_previous(state, lambda found: found.logical_date)

    def _of_previous(self, state: str | None, part: Callable[[TaskSummary], Any]) -> Any:
        async def read() -> Any:
            found = await previous_instance(self, state)
            return found and part(found)

        return settle(Pending("The previous task instance", self.host, read))

    def refresh_from_db(self, session: None = None) -> None:
        """Does nothing, since this object is always up to date."""

    def current_state(self) -> str:
        return self._state

    def is_eligible_to_retry(self) -> bool:
        return self.try_number <= self.max_tries

    def on_stop(self, callback: Callable[[], Any]) -> None:
        """Have `callback` run once if this try is cancelled or times out. It is `on_kill` for code in a function."""
        if callback not in self.stoppers:
            self.stoppers = (*self.stoppers, callback)

    def on_end(self, callback: Callable[[], Any]) -> None:
        """Have `callback` run once when the task's code has returned or raised, before any retry."""
        if callback not in self.finishers:
            self.finishers = (*self.finishers, callback)

    def show(self, name: Literal["rendered", "map_index_name", "note", "triggered"], value: Any) -> None:
        if name not in SHOWN:
            raise ValueError(f"A try shows only {', '.join(SHOWN)}. To keep {name!r}, use ti.xcom_push.")
        self.shown = {**(self.shown or {}), name: value}

    def add_effects(self, **effects: Any) -> None:
        self.effects = replace(self.effects, **effects)

    def note_untrusted(self, *texts: str | None) -> None:
        """Record that the attempt reads these stored values, which the DAG's author did not choose."""
        self.untrusted_reads += 1
        self.untrusted_openings = self.untrusted_openings.union(*(template_openings(text) for text in texts if text))

    def refuse_untrusted_template(self, what: str, text: str) -> None:
        """For text that is about to be rendered, and may already hold untrusted input."""
        if self.host.trust_conf:
            return
        for opening in (*template_openings(self.run.conf), *template_openings(self.run_id), *self.untrusted_openings):
            if opening in text:
                raise AirflowFailException(
                    f"{what} of task {self.task_id!r} holds {opening!r}, as the run's conf or other text from outside "
                    "does, and would be rendered as a template. Keep the value out of what is rendered: for a "
                    'command, pass it in env= and write "$NAME".'
                )

    def xcom_push(self, key: str, value: Any, execution_date: datetime | None = None) -> None:
        """As in Airflow 2, the value belongs to this run whatever `execution_date` says."""
        if execution_date is not None and execution_date < self.logical_date:
            raise ValueError(f"XCom {key!r} cannot be dated {execution_date}, before its run. Leave the date out.")
        if not isinstance(key, str):
            raise UnstorableValue(f"An XCom key must be text, but task {self.task_id!r} gave {key!r}.")
        xcoms.push(self, key, xcoms.encode(self, key, value))

    xcom_pull = xcoms.xcom_pull


for _name in _TASK_ATTRIBUTES:
    setattr(TaskInstance, _name, property(lambda ti, name=_name: getattr(ti.task, name)))  # type: ignore[misc]
