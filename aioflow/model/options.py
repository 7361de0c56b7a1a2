"""The keyword arguments of operators and decorators, for type checkers: `**kwargs: Unpack[OperatorOptions]`."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from aioflow.model.arguments import TaskArguments

if TYPE_CHECKING:
    from aioflow.model.dag import DAG
    from aioflow.model.graph.task_group import TaskGroup


class OperatorOptions(TaskArguments, total=False):
    """What every operator takes."""

    task_id: str
    dag: "DAG | None"
    task_group: "TaskGroup | None"
    default_args: Mapping[str, Any] | None
    params: Mapping[str, Any] | None
    pre_execute: Callable[..., Any] | None
    post_execute: Callable[..., Any] | None
    undo: Callable[..., Any] | None


class SensorOptions(OperatorOptions, total=False):
    """What every sensor takes."""

    poke_interval: timedelta | float | None
    timeout: timedelta | float | None
    mode: str | None
    soft_fail: bool
    silent_fail: bool
    never_fail: bool
    exponential_backoff: bool
    max_wait: timedelta | float | None
    jitter: float | None
    deferrable: bool


class GroupOptions(TypedDict, total=False):
    group_id: str | None
    prefix_group_id: bool
    parent_group: "TaskGroup | None"
    dag: "DAG | None"
    default_args: Mapping[str, Any] | None
    tooltip: str
    ui_color: str
    ui_fgcolor: str
    add_suffix_on_collision: bool
    group_display_name: str
    doc_md: str | None


class FunctionOptions(OperatorOptions, total=False):
    templates_dict: Any
    templates_exts: Sequence[str] | None


class CallOptions(FunctionOptions, total=False):
    python_callable: Callable[..., Any]
    op_args: Any
    op_kwargs: Any


# `@task` and its variants


class PythonOptions(FunctionOptions, total=False):
    show_return_value_in_logs: bool


class ShortCircuitOptions(PythonOptions, total=False):
    ignore_downstream_trigger_rules: bool


class PythonSensorOptions(FunctionOptions, SensorOptions):
    pass


class BashOptions(FunctionOptions, total=False):
    env: Mapping[str, Any] | None
    append_env: bool
    output_encoding: str
    skip_on_exit_code: int | Container[int] | None
    skip_exit_code: int | None
    cwd: Any
    output_processor: Callable[[str], Any] | None


class _OtherPythonOptions(PythonOptions, total=False):
    serializer: str | None
    use_dill: bool
    string_args: Iterable[str] | None
    skip_on_exit_code: int | Container[int] | None
    env_vars: Mapping[str, str] | None
    inherit_env: bool
    expect_airflow: bool


class ExternalPythonOptions(_OtherPythonOptions, total=False):
    python: str | PathLike[str]
    expect_pendulum: bool


class VirtualenvOptions(_OtherPythonOptions, total=False):
    requirements: str | Iterable[str] | None
    python_version: str | None
    system_site_packages: bool
    pip_install_options: Sequence[str] | None
    index_urls: str | Collection[str] | None
    index_urls_from_connection_ids: str | Collection[str] | None
    venv_cache_path: str | PathLike[str] | None


# A TypedDict cannot be unpacked through a type variable, but a ParamSpec can capture these signatures.
def python(**options: Unpack[PythonOptions]) -> None: ...
def short_circuit(**options: Unpack[ShortCircuitOptions]) -> None: ...
def sensor(**options: Unpack[PythonSensorOptions]) -> None: ...
def bash(**options: Unpack[BashOptions]) -> None: ...
def external_python(**options: Unpack[ExternalPythonOptions]) -> None: ...
def virtualenv(**options: Unpack[VirtualenvOptions]) -> None: ...
