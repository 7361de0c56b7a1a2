"""Airflow's model as an asyncio library."""

import importlib
from typing import TYPE_CHECKING, Any

from aioflow.model.dag import DAG, dag
from aioflow.model.edges import Label, chain, chain_linear, cross_downstream
from aioflow.model.operator import BaseOperator
from aioflow.model.task_group import TaskGroup
from aioflow.model.taskflow import setup, task, task_group, teardown

if TYPE_CHECKING:
    from aioflow.engine.engine import Engine

_LATE = {"Engine": "aioflow.engine.engine"}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'aioflow' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)
