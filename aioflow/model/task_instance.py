"""`ti`: one try of one task, as its own code sees it."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from aioflow.exceptions import UnstorableValue
from aioflow.model import codec
from aioflow.model.context import Context
from aioflow.model.host import Host, RunData
from aioflow.model.task_log import try_logger
from aioflow.model.waits import Wait

if TYPE_CHECKING:
    from aioflow.model.operator import BaseOperator

RETURN_VALUE = "return_value"


class TaskInstance:
    # Defaults live on the class, since one of these is made for every attempt.
    state: str = "running"
    wait: Wait | None = None
    """The wait that this run of `execute` comes back from, if the try has parked."""
    free_tries = 0
    """Earlier tries that used no retry: cleared or interrupted ones."""
    first_started_at = 0.0
    """When the first try since the last clearing began, if that is not this one."""
    ended_at = 0.0
    notes: dict[str, Any] | None = None
    stopping: BaseException | None = None
    """Why the engine is stopping this attempt."""
    handle: Any = None
    """The runner's own record of the attempt."""

    def __init__(
        self, task: "BaseOperator", run: RunData, host: Host, map_index: int, try_number: int, started_at: float
    ) -> None:
        self.task = task
        self.run = run
        self.host = host
        self.map_index = map_index
        self.try_number = try_number
        self.started_at = started_at
        self.pushed: dict[str, str] = {}

    @property
    def context(self) -> Context:
        return Context(self)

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
    def log(self) -> logging.Logger:
        return try_logger(self)

    def note(self, name: str, value: Any) -> None:
        """Store plain JSON with the try's outcome. The engine acts on `skip`, a list of task ids to skip."""
        self.notes = {**(self.notes or {}), name: value}

    def xcom_push(self, key: str, value: Any) -> None:
        try:
            self.pushed[key] = codec.encode(value, self.task.dag.dialect.xcom_keys_become_text)
        except UnstorableValue as error:
            raise UnstorableValue(f"XCom {key!r} of task {self.task_id!r}: {error}") from None

    def xcom_pull(self, task_ids: str | Iterable[str] | None = None, key: str = RETURN_VALUE) -> Any:
        raise NotImplementedError
