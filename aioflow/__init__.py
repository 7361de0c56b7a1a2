"""Airflow's model as an asyncio library."""

from typing import TYPE_CHECKING

from aioflow.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowNotFoundException,
    AirflowSkipException,
    DagDefinitionError,
    EditConflict,
    EngineStopped,
    HomeInUse,
    InvalidRequest,
    MissingExtra,
    NotAllowed,
    NotAssigned,
    ParamValidationError,
    RequestClosed,
    RunConflict,
    RunEnded,
    RunFailed,
    SchemaTooNew,
    StoreDamaged,
    StoreError,
    UnstorableValue,
    UnusableHome,
)
from aioflow.model import providers as _providers
from aioflow.model.assets.asset import Asset, AssetAccessControl, AssetAlias, AssetAll, AssetAny, Dataset, Metadata
from aioflow.model.dag import DAG
from aioflow.model.dag_decorator import dag
from aioflow.model.durable.calls import receive, run_dag, sleep
from aioflow.model.graph.edges import Label, chain, chain_linear, cross_downstream
from aioflow.model.graph.task_group import TaskGroup
from aioflow.model.limits.limit import Limit, RetryAfter
from aioflow.model.loop import LoopDecision
from aioflow.model.operator import BaseOperator
from aioflow.model.params import Param, ParamsDict
from aioflow.model.runtime.context import Context, get_current_context
from aioflow.model.runtime.iteration import LoopContext
from aioflow.model.runtime.messages import Message
from aioflow.model.runtime.publish import publish
from aioflow.model.runtime.resources import per_attempt
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.states import RunState, RunType, TaskState, TriggerRule, WeightRule
from aioflow.model.support.lazy_exports import lazy_exports, lazy_function
from aioflow.model.taskflow import setup, task, task_group, teardown
from aioflow.model.templates.rendering import literal
from aioflow.model.watchers import AssetWatcher
from aioflow.model.xcom_arg import XComArg

# These are imported when first named, so that a file that only declares DAGs loads no engine.
if TYPE_CHECKING:
    from aioflow.client import BlockingBackfill, BlockingEvents, BlockingRun, Client
    from aioflow.engine.api.access import AuditEntry, TokenInfo
    from aioflow.engine.api.assets import AssetInfo, AssetUpdate
    from aioflow.engine.api.attention import ActivityStep, Affected, Concern
    from aioflow.engine.api.engine import Engine
    from aioflow.engine.api.handlers import SubscriptionInfo
    from aioflow.engine.api.input_requests import InputRequest
    from aioflow.engine.api.limits import LimitInfo, LimitKeyInfo
    from aioflow.engine.api.maintenance import Health
    from aioflow.engine.api.named_schedules import ScheduleInfo
    from aioflow.engine.api.notes import Note
    from aioflow.engine.api.overview import LogPiece
    from aioflow.engine.api.processes import ProcessInfo
    from aioflow.engine.api.run import Run
    from aioflow.engine.api.schedules import Backfill, BackfillInfo, BackfillProgress, NextRun, PlannedRun, Unpaused
    from aioflow.engine.api.transaction import Transaction
    from aioflow.engine.api.variables import PoolInfo, VariableInfo
    from aioflow.engine.events.stream import Event, Events, Notice
    from aioflow.model.runtime.dag_test import DagTestResult
    from aioflow.model.runtime.input_forms import HITLUser
    from aioflow.model.runtime.task_info import TaskInfo
    from aioflow.model.settings.connection import Connection
    from aioflow.model.settings.variable import Variable
    from aioflow.model.support.access import Role, acting_as
    from aioflow.operators.assets import asset
    from aioflow.store.pages import Page
    from aioflow.store.pruning import Pruned
    from aioflow.store.queries.messages import MessageInfo
    from aioflow.store.queries.steps import StepInfo
    from aioflow.store.records import Cell, DagInfo, Instance, LoadError, RunBrief, RunInfo, WaitInfo
    from aioflow.store.structure import DagStructure
else:
    __getattr__ = lazy_exports()

_providers.run_once = lazy_function("aioflow.engine.oneshot.dag_test:run_once")
_providers.hook_for = lazy_function("aioflow.hooks.by_type:hook_for")
_providers.provided_hook = lazy_function("aioflow.airflow.providers.registry:provided_hook")
_providers.secret_extras = lazy_function("aioflow.airflow.providers.registry:secret_extras")
_providers.task_decorators = lazy_function("aioflow.airflow.providers.registry:task_decorators")
_providers.option_defaults = lazy_function("aioflow.airflow.providers.registry:option_defaults")
_providers.import_object = lazy_function("aioflow.airflow.providers.manager:object_at")

__all__ = [
    "DAG",
    "ActivityStep",
    "Affected",
    "AirflowException",
    "AirflowFailException",
    "AirflowNotFoundException",
    "AirflowSkipException",
    "Asset",
    "AssetAccessControl",
    "AssetAlias",
    "AssetAll",
    "AssetAny",
    "AssetInfo",
    "AssetUpdate",
    "AssetWatcher",
    "AuditEntry",
    "Backfill",
    "BackfillInfo",
    "BackfillProgress",
    "BaseOperator",
    "BlockingBackfill",
    "BlockingEvents",
    "BlockingRun",
    "Cell",
    "Client",
    "Concern",
    "Connection",
    "Context",
    "DagDefinitionError",
    "DagInfo",
    "DagStructure",
    "DagTestResult",
    "Dataset",
    "EditConflict",
    "Engine",
    "EngineStopped",
    "Event",
    "Events",
    "HITLUser",
    "Health",
    "HomeInUse",
    "InputRequest",
    "Instance",
    "InvalidRequest",
    "Label",
    "Limit",
    "LimitInfo",
    "LimitKeyInfo",
    "LoadError",
    "LogPiece",
    "LoopContext",
    "LoopDecision",
    "Message",
    "MessageInfo",
    "Metadata",
    "MissingExtra",
    "NextRun",
    "NotAllowed",
    "NotAssigned",
    "Note",
    "Notice",
    "Page",
    "Param",
    "ParamValidationError",
    "ParamsDict",
    "PlannedRun",
    "PoolInfo",
    "ProcessInfo",
    "Pruned",
    "RequestClosed",
    "RetryAfter",
    "Role",
    "Run",
    "RunBrief",
    "RunConflict",
    "RunEnded",
    "RunFailed",
    "RunInfo",
    "RunState",
    "RunType",
    "ScheduleInfo",
    "SchemaTooNew",
    "StepInfo",
    "StoreDamaged",
    "StoreError",
    "SubscriptionInfo",
    "TaskGroup",
    "TaskInfo",
    "TaskInstance",
    "TaskState",
    "TokenInfo",
    "Transaction",
    "TriggerRule",
    "Unpaused",
    "UnstorableValue",
    "UnusableHome",
    "Variable",
    "VariableInfo",
    "WaitInfo",
    "WeightRule",
    "XComArg",
    "acting_as",
    "asset",
    "chain",
    "chain_linear",
    "cross_downstream",
    "dag",
    "get_current_context",
    "literal",
    "per_attempt",
    "publish",
    "receive",
    "run_dag",
    "setup",
    "sleep",
    "task",
    "task_group",
    "teardown",
]
