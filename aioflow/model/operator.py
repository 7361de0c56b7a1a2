"""`BaseOperator`: a task as it is declared, and the copy of it that one attempt runs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Unpack

from aioflow.exceptions import AirflowException, DagDefinitionError, TaskHasNoDag
from aioflow.model.arguments import OLD_TASK_ARGUMENTS, TASK_ARGUMENTS, TaskArguments, function
from aioflow.model.dag_run import has_conf
from aioflow.model.defaults import defaults_for, unknown_argument, unmapping, with_defaults
from aioflow.model.dialect import NATIVE
from aioflow.model.graph import scope
from aioflow.model.graph import walks as graph
from aioflow.model.graph.edges import add_edge
from aioflow.model.graph.setup_teardown import TaskNode
from aioflow.model.host import is_async, running
from aioflow.model.params import ContextParams, ParamsDict
from aioflow.model.runtime.context import Context, instance_of
from aioflow.model.runtime.invoke import awaitable, invoke
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.task_log import OPERATOR_LOGGER
from aioflow.model.runtime.triggers import BaseTrigger, StartTriggerArgs, TaskDeferred
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.support.names import check_id, iteration_id, split_number
from aioflow.model.support.provider_code import extends_provider, is_from_provider
from aioflow.model.task_settings import TaskSettings
from aioflow.model.templates.provider_guards import guard_provider_fields
from aioflow.model.templates.rendering import NamedFields, read_template_files, render_fields, render_value
from aioflow.model.xcom_arg import PlainXComArg, XComArg, references

if TYPE_CHECKING:
    from aioflow.model.dag import DAG
    from aioflow.model.graph.task_group import TaskGroup
    from aioflow.model.loop import LoopTaskGroup
    from aioflow.model.mapped_operator import OperatorPartial
    from aioflow.model.mapping import Expansion

_GRAPH = ("upstream_task_ids", "downstream_task_ids")
_RENDERING = (
    *("render_template_fields", "render_template", "prepare_template", "get_template_env"),
    *("_do_render_template_fields", "_render_nested_template_fields"),
)


class BaseOperator(TaskSettings, TaskNode):
    """The base of every task. Subclass it and write `execute(self, context)`, as `async def` or `def`.

    Every operator, and `@task`, takes these arguments. A duration is a `timedelta` or seconds.

    - `retries` (0), `retry_delay` (5 minutes), `retry_exponential_backoff`, `max_retry_delay` (24 hours).
    - `retry_on`: an exception class, several, or a function of the error. Other errors get no retry.
    - `retry_policy`: an `ExceptionRetryPolicy` or another `RetryPolicy`.
    - `execution_timeout`: stops a try that takes longer.
    - `undo`: a task or a function, which gets this task's result as its first argument if the run then fails or is
      cancelled. It runs in the engine, as the task `ID:undo`. See docs/guides/saga.md.
    - `on_interrupt`: whether a try that a crash cut off runs again at no cost ("rerun"), or has failed ("fail").
    - `trigger_rule`: the `TriggerRule` that its upstream tasks must meet.
    - `depends_on_past`: wait until it has succeeded or been skipped in the previous run by logical date. With a
      schedule and catchup, manual runs do not count. `wait_for_downstream` asks the same of its children, and
      `wait_for_past_depends_before_skipping` also delays a skip by its trigger rule.
    - `start_date`, `end_date`: it is part only of runs with a logical date between these.
    - `runner`: "thread" or "process". By default an `async def` runs on the loop, and a `def` in a thread.
    - `queue`: sends it to Dask, if the engine's `queues` has that name.
    - `pool`, `pool_slots`, `limits`, `max_active_tis_per_dag`, `max_active_tis_per_dagrun`: how many run at once.
    - `priority_weight`, `weight_rule`: the order within a DAG, and within a named pool. Otherwise DAGs take turns.
    - `on_success_callback`, `on_failure_callback`, `on_retry_callback`, `on_skipped_callback`: a function of the
      context, or a list. They run at least once, after the state is on disk. One that raises is logged. A cancel, a
      `dagrun_timeout` and a mark as failed call the failure callback too. `run.wait()` does not wait for callbacks.
    - `on_execute_callback`, `pre_execute`, `post_execute`: called within the try.
    - `email`, `email_on_failure`, `email_on_retry`: alerts, sent as `SmtpHook` describes.
    - `sla`: counts from when the run was due. A task that has not succeeded or been skipped by then goes on, with an
      `sla_missed` event, an email and a call of the DAG's `sla_miss_callback`.
    - `do_xcom_push`, `multiple_outputs`: whether its result is stored, and also each key of a dict.
    - `inlets`, `outlets`: the assets that it reads, and that its success updates.
    - `was`: the id that it had before a rename.
    - `params`, `owner`, `doc_md`, `task_display_name`, `map_index_template`: as in Airflow.

    `executor`, `executor_config` and `resources` have no effect, and `run_as_user` is refused.

    A subclass may set these attributes:

    - `template_fields`: attributes that sandboxed Jinja renders before each try, also inside lists and dicts. An
      undefined name fails the try. Values that arrive by XCom or params are not rendered.
    - `template_ext`: text with one of these endings names a template file, in UTF-8 or in UTF-16 with a BOM.
    - `template_guards`, `xcom_from_outside`: see `UnsafeConf`.

    Each try runs on a copy of the operator, with its own copy of each list, dict and set attribute. To have a type
    checker see its options, annotate `**kwargs: Unpack[OperatorOptions]`, from `aioflow.model.options`.
    """

    template_fields: Collection[str] = ()
    template_ext: Sequence[str] = ()
    template_fields_renderers: Mapping[str, str] = {}
    template_guards: Mapping[str, str] = {}
    xcom_from_outside: bool = False
    """This operator's XComs are untrusted input, so templates guard them as they do `conf`."""
    returns_dag_result: bool = False
    operator_extra_links: Collection[Any] = ()
    custom_operator_name: str | None = None
    ui_color = "#fff"
    ui_fgcolor = "#000"
    log = OPERATOR_LOGGER
    start_from_trigger = False
    start_trigger_args: StartTriggerArgs | None = None

    is_setup: bool = False
    is_teardown: bool = False
    on_failure_fail_dagrun: bool = False
    params_are_asked_for: bool = False
    """Its own params are a form for a person, so they need have no value that fits when it starts."""
    feeds_mapping: bool = False
    """Another task expands over this one's result."""
    expansion: "Expansion | None" = None
    """What this task, or its group, is mapped over."""
    loop_group: "LoopTaskGroup | None" = None
    """The loop that this task is in."""
    loop_iteration: int = 1
    step_identity: tuple[Any, ...] | None = None
    """Of one call of a task as a step: what its idempotency key is made from."""
    task_group: "TaskGroup | None" = None
    subdag: "DAG | None" = None
    undo_with: Any = None
    """Its `undo`, as a task."""
    undo_name = ""
    """Of a step: the name by which that is found once its caller has gone."""
    callbacks_name = ""
    """Of a step: the name by which its callbacks are found after a restart."""
    undoes = ""
    """Of an undo: the idempotency key of the work that it reverses."""
    is_remote = False
    """This is the engine's stand-in for a task whose code is only in its Airflow file's own processes."""

    _dag: "DAG | None" = None
    _display_name: str | None = None
    _field_being_rendered: str | None = None
    _own_params: ParamsDict | None = None
    _shares_params = True
    """Whether other tasks or the DAG may hold the same values, until `params` hands them out to be changed."""
    _pre_execute_hook: Callable[..., Any] | None = None
    _post_execute_hook: Callable[..., Any] | None = None
    operator_class: "type[BaseOperator]"
    """Its own class, or for a mapped task that of its instances."""
    prefers_process: ClassVar[bool] = False
    """With no `runner`, it runs in a worker process if one can find its DAG."""
    renders_itself: ClassVar[bool] = False
    _may_keep_state: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.operator_class = cls
        constructor = cls.__init__
        if "__init__" in vars(cls) or not hasattr(constructor, "argument_names"):
            cls.__init__ = with_defaults(constructor)  # type: ignore[method-assign]
        if isinstance(cls.template_fields, str):
            cls.template_fields = (cls.template_fields,)
        cls.renders_itself = any(getattr(cls, name) is not getattr(BaseOperator, name) for name in _RENDERING)
        cls._may_keep_state = not cls.__module__.startswith("aioflow.")
        guard_provider_fields(cls)
        if is_from_provider(cls):
            cls.xcom_from_outside = True
            # Cosmos runs dbt within the process, and changes the working folder and the environment for that.
            cls.prefers_process = cls.__module__.startswith("cosmos.")

    @with_defaults
    def __init__(
        self,
        task_id: str,
        *,
        dag: "DAG | None" = None,
        task_group: "TaskGroup | None" = None,
        default_args: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        pre_execute: Callable[..., Any] | None = None,
        post_execute: Callable[..., Any] | None = None,
        undo: Callable[..., Any] | None = None,
        **arguments: Unpack[TaskArguments],
    ) -> None:
        mapped = unmapping.get()
        group = None if mapped else task_group or scope.open_group(dag)
        if mapped is not None:
            vars(self).update(mapped.shared_attributes())
        else:
            check_id("task_id", task_id)
            self.task_id: str = task_id if group is None else check_id("task_id", group.child_id(task_id))
            self.upstream_task_ids: set[str] = set()
            self.downstream_task_ids: set[str] = set()
            defaults = defaults_for({"dag": dag, "task_group": group, "default_args": default_args})
            for name, value in defaults.items():
                if name not in arguments and (name in TASK_ARGUMENTS or name in OLD_TASK_ARGUMENTS):
                    self._set_argument(name, value, group)
            if defaults.get("params"):
                self._add_params(defaults["params"])
        for name, value in arguments.items():
            self._set_argument(name, value, group)
        if self._may_keep_state:
            # Subclasses add to these in place, as they may in Airflow.
            vars(self).update({name: [] for name in ("inlets", "outlets") if getattr(self, name) == ()})
        if params:
            self._add_params(params)
        if pre_execute is not None:
            self._pre_execute_hook = function("pre_execute", pre_execute)
        if post_execute is not None:
            self._post_execute_hook = function("post_execute", post_execute)
        if undo is not None and mapped is None:
            from aioflow.model.undo.operators import checked_undo

            self.undo_with = checked_undo(self.task_id, undo)
        if group is not None:
            (dag or group.dag).add_task(self, group)

    def _set_argument(self, name: str, value: Any, group: "TaskGroup | None") -> None:
        name = OLD_TASK_ARGUMENTS.get(name, name)
        if name not in TASK_ARGUMENTS:
            raise unknown_argument(self.operator_class, self.task_id, name)
        try:
            if group is not None and value is not None and name in ("start_date", "end_date"):
                value = group.dag.moment(name, value)
            setattr(self, name, TASK_ARGUMENTS[name](name, value))
        except DagDefinitionError as error:
            raise DagDefinitionError(f"Task {self.task_id!r}: {error}") from None

    def _add_params(self, params: Mapping[str, Any]) -> None:
        merged = ParamsDict()
        merged.update(self._own_params or {})
        merged.update(params)
        self._own_params, self._shares_params = merged, True

    def _depend_on_arguments(self) -> None:
        for source in references(self.written_arguments()):
            add_edge(source.operator, self)

    def validate_arguments(self) -> None:
        """Give attributes that were assigned after construction the checks and edges that arguments get."""
        for name in vars(self).keys() & TASK_ARGUMENTS.keys():
            if name not in self.template_fields:
                self._set_argument(name, getattr(self, name), self.task_group)
        if self.undo_with is not None and self.dag.dialect is not NATIVE:
            raise DagDefinitionError(f"Task {self.task_id!r}: undo= needs a native DAG. Import DAG from aioflow.")
        if self.wait_for_downstream:
            self.depends_on_past = True
        self._depend_on_arguments()

    def definition_warnings(self) -> Iterator[str]:
        """What was declared for this task but has no effect."""
        for name in ("executor", "executor_config", "resources"):
            if getattr(self, name):
                yield f"{name} has no effect in aioflow. Choose where the task runs with runner= or queue=."

    def unfilled_parameters(self) -> list[str]:
        """The parameters of the task's function that only a resource can fill."""
        return []

    def __repr__(self) -> str:
        return f"<Task({self.task_type}): {getattr(self, 'task_id', '?')}>"

    # What the task is

    @property
    def dag(self) -> "DAG":
        if self._dag is None:
            raise TaskHasNoDag(f"Task {self.task_id!r} is in no DAG. Create it inside `with DAG(...):`, or pass dag=.")
        return self._dag

    @dag.setter
    def dag(self, dag: "DAG") -> None:
        dag.add_task(self)

    def get_dag(self) -> "DAG | None":
        return self._dag

    def has_dag(self) -> bool:
        return self._dag is not None

    @property
    def dag_id(self) -> str:
        return f"adhoc_{self.owner}" if self._dag is None else self._dag.dag_id

    @property
    def node_id(self) -> str:
        return self.task_id

    @property
    def task_display_name(self) -> str:
        return self._display_name or self.task_id

    @task_display_name.setter
    def task_display_name(self, name: str | None) -> None:
        self._display_name = name

    @property
    def label(self) -> str:
        """The name to show inside the task's group."""
        prefix = self.task_group.child_id("") if self.task_group else ""
        return self._display_name or self.task_id.removeprefix(prefix)

    @property
    def task_type(self) -> str:
        name = self.operator_class.__name__
        return name if self._dag is None else self._dag.decorated_types.get(self.custom_operator_name, name)

    @property
    def operator_name(self) -> str:
        return self.custom_operator_name or self.task_type

    @property
    def params(self) -> ParamsDict:
        """Its own to change. In the task's own try they are those of its context, which the run's `conf` overrides."""
        ti = running.get()
        in_its_try = ti is not None and ti.task is self and not self.params_are_asked_for
        if ti is not None and in_its_try and (has_conf(ti.run) or self.dag.dialect.arguments_join_context):
            return ContextParams(ti.context["params"])
        if self._own_params is None or self._shares_params:
            self._own_params, self._shares_params = self.declared_params.unshared(), False
        elif self._dag is not None:
            self._own_params.add_missing(self._dag.params)
        return self._own_params

    @params.setter
    def params(self, params: Mapping[str, Any] | None) -> None:
        self._own_params = None
        self._add_params(params or {})

    @property
    def declared_params(self) -> ParamsDict:
        """The DAG's params, overridden by the task's own."""
        if not self._own_params and self._dag is not None:
            return self._dag.params
        merged = ParamsDict()
        merged.update(self._dag.params if self._dag else {})
        merged.update(self._own_params or {})
        return merged

    @property
    def output(self) -> XComArg[Any]:
        """Its result, to pass to other tasks."""
        return PlainXComArg(self)

    def add_inlets(self, inlets: Sequence[Any]) -> None:
        self.inlets = [*self.inlets, *inlets]

    def add_outlets(self, outlets: Sequence[Any]) -> None:
        self.outlets = [*self.outlets, *outlets]

    @classmethod
    def partial(cls, **arguments: Any) -> "OperatorPartial":
        """The arguments that every instance shares. Follow it with `.expand(...)` or `.expand_kwargs(...)`."""
        from aioflow.model.mapped_operator import OperatorPartial

        return OperatorPartial(cls, arguments)

    # Its place in the graph

    @property
    def roots(self) -> "list[BaseOperator]":
        return [self]

    leaves = roots

    def get_direct_relative_ids(self, upstream: bool = False) -> set[str]:
        return self.upstream_task_ids if upstream else self.downstream_task_ids

    def get_direct_relatives(self, upstream: bool = False) -> "list[BaseOperator]":
        return [self.dag.task_dict[task_id] for task_id in sorted(self.get_direct_relative_ids(upstream))]

    def get_flat_relative_ids(self, upstream: bool = False) -> set[str]:
        return set(graph.relatives(self._dag.task_dict, [self.task_id], upstream)) if self._dag else set()

    def get_flat_relatives(self, upstream: bool = False) -> "list[BaseOperator]":
        return [self.dag.task_dict[task_id] for task_id in sorted(self.get_flat_relative_ids(upstream))]

    @property
    def upstream_list(self) -> "list[BaseOperator]":
        return self.get_direct_relatives(upstream=True)

    @property
    def downstream_list(self) -> "list[BaseOperator]":
        return self.get_direct_relatives(upstream=False)

    @property
    def priority_weight_total(self) -> int:
        weights = {} if self._dag is None else self._dag.priority_weights()
        # A step has a DAG, but no place in its graph.
        return weights.get(self.task_id, self.priority_weight)

    # What the engine asks

    @property
    def has_hooks(self) -> bool:
        """Whether anything is to be called before or after `execute`."""
        kind = self.operator_class
        return bool(
            self.on_execute_callback
            or self._pre_execute_hook
            or self._post_execute_hook
            or kind.pre_execute is not BaseOperator.pre_execute
            or kind.post_execute is not BaseOperator.post_execute
        )

    @property
    def runs_async(self) -> bool:
        """Whether `execute` can be called on the loop."""
        return self.instances_run_async(vars(self))

    @classmethod
    def instances_run_async(cls, arguments: Mapping[str, Any]) -> bool:
        """The same for an operator that a mapping has yet to construct."""
        return is_async(cls.execute)

    @property
    def is_noop(self) -> bool:
        """Whether the task can be marked successful without an attempt."""
        return False

    @property
    def stored_id(self) -> str:
        """The id of the task's records: in a loop, one for each iteration."""
        return self.task_id if self.loop_group is None else iteration_id(self.task_id, self.loop_iteration)

    @property
    def former_ids(self) -> list[str]:
        """What `was` may name: an id in the task's own group, or a whole id. A repeated call adds its number to it."""
        if self.was is None:
            return []
        number = split_number(self.task_id)[1]
        was = f"{self.was}__{number}" if number and not split_number(self.was)[1] else self.was
        return list(dict.fromkeys([self.task_group.child_id(was) if self.task_group else was, was]))

    def written_arguments(self) -> Any:
        """What the file passes to it, which tells it from other calls of the same function or class."""
        return [getattr(self, field, None) for field in self.template_fields]

    def in_iteration(self, index: int) -> "BaseOperator":
        other = object.__new__(type(self))
        other.__dict__ = {**self.__dict__, "loop_iteration": index}
        return other

    def prepare(self, ti: TaskInstance) -> "BaseOperator":
        """A copy for one attempt, with its template fields rendered."""
        prepared = ti.task = object.__new__(type(self))
        attributes = prepared.__dict__ = self.__dict__.copy()
        if self._may_keep_state:
            # A subclass that appends to `self.rows` must not see what another attempt appended.
            for name, value in attributes.items():
                if type(value) in (list, dict, set) and name not in _GRAPH:
                    attributes[name] = value.copy()
        render_fields(prepared, ti)
        return prepared

    def name_map_index(self, ti: TaskInstance) -> None:
        if ti.map_index < 0:
            return
        try:
            name = render_value(self.map_index_template, ti, task=self, field="map_index_template")
            ti.show("map_index_name", str(name)[:250])
        except Exception as error:
            ti.log.warning("map_index_template could not be rendered: %s", error)

    # What a subclass overrides or calls

    def execute(self, context: Any) -> Any:
        """Do the work. What it returns is the task's result."""
        raise NotImplementedError(f"{self.task_type} has no execute method. Define execute(self, context).")

    @awaitable
    def pre_execute(self, context: Any) -> Any:
        return invoke(self._pre_execute_hook, context)

    @awaitable
    def post_execute(self, context: Any, result: Any = None) -> Any:
        return invoke(self._post_execute_hook, context, result)

    def run(self, start_date: datetime | None = None, end_date: datetime | None = None, **options: Any) -> None:
        """For a unit test: run this task alone, here, once for each date. Raises what the task raises."""
        from aioflow.model.runtime.standalone import run_between

        run_between(self, start_date, end_date)

    def on_kill(self) -> Any:
        """Called when a running attempt is stopped, to end what it started elsewhere."""

    def defer(
        self,
        *,
        trigger: BaseTrigger,
        method_name: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        timeout: timedelta | float | None = None,
    ) -> NoReturn:
        """Give up the slot until the trigger fires, and then go on in `method_name(context, event, **kwargs)`."""
        raise TaskDeferred(trigger=trigger, method_name=method_name, kwargs=kwargs, timeout=timeout)

    def render_template(self, content: Any, context: Any = None, jinja_env: Any = None, seen_oids: Any = None) -> Any:
        """Render a value that is not a template field, during an attempt. `context` may be a dict of more names."""
        field = self._field_being_rendered
        if field is None and content:
            # A provider's `@task.sql` puts what its function returned in a field, and then renders that.
            field = next((name for name in self.template_guards if getattr(self, name, None) is content), None)
            if field is not None:
                instance_of(context, self).refuse_untrusted_template(field, str(content))
        return self._render(content, context, jinja_env, field or "render_template")

    def render_template_fields(self, context: Any, jinja_env: Any = None) -> None:
        """For an operator that a task's code makes and runs by hand. An override is called before each attempt."""
        if type(self).prepare_template is not BaseOperator.prepare_template:
            read_template_files(self)
            self.prepare_template()
        jinja_env = jinja_env or (self.get_template_env() if self.has_dag() else None)
        self._do_render_template_fields(self, self.template_fields, context, jinja_env, set())

    # Private in Airflow too, but its providers call and override these two.

    def _do_render_template_fields(
        self, parent: Any, template_fields: Iterable[str], context: Any, jinja_env: Any, seen_oids: set[int]
    ) -> None:
        if isinstance(seen_oids, NamedFields):
            seen_oids.fields = tuple(template_fields)
            return
        try:
            for name in template_fields:
                # An override of `render_template` is not told the field, which decides what guards it.
                self._field_being_rendered = name
                setattr(parent, name, self.render_template(getattr(parent, name), context, jinja_env))
        finally:
            vars(self).pop("_field_being_rendered", None)

    def _render_nested_template_fields(self, content: Any, context: Any, jinja_env: Any, seen_oids: set[int]) -> None:
        """An override names the template fields of an object that has no `template_fields` of its own."""

    def prepare_template(self) -> None:
        """Called before rendering, once the fields that name files hold their text."""

    def get_template_env(self, dag: "DAG | None" = None) -> Any:
        return (dag or self.dag).get_template_env()

    def _render(self, value: Any, context: Any, jinja_env: Any, field: str) -> Any:
        ti = instance_of(context, self)
        if getattr(jinja_env, "overlayed", False) and extends_provider(type(self)):
            # Providers make an overlay only to add filters, which it shares with the environment that it came from.
            jinja_env = jinja_env.linked_to
        if jinja_env is not None and jinja_env is not (self._dag or ti.task.dag).get_template_env():
            raise AirflowException("Templates use their DAG's Jinja environment. Set it up in DAG(...).")
        task = self
        if self._dag is None:
            task = copy(self)
            task._dag = ti.task.dag
        # What the attempt's context has too is read from there, where the guard on `conf` can see it.
        own = ti.context
        given = {} if context is None or isinstance(context, Context) else context
        names = {name: item for name, item in given.items() if name not in own or item is not own.peek(name)}
        return render_value(value, ti, task=task, field=field, names=names or None)

    @staticmethod
    def xcom_push(context: Any, key: str, value: Any) -> None:
        context["ti"].xcom_push(key, value)

    @staticmethod
    def xcom_pull(context: Any, task_ids: Any = None, key: str = RETURN_VALUE, **options: Any) -> Any:
        return context["ti"].xcom_pull(task_ids=task_ids, key=key, **options)


BaseOperator.operator_class = BaseOperator
