"""Where an engine's DAGs come from: objects, a file or a folder."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import anyio.to_thread

from aioflow.engine.support.log import log
from aioflow.engine.support.pacing import paced
from aioflow.exceptions import DagDefinitionError, InvalidRequest
from aioflow.model.dag import DAG
from aioflow.model.host import Secrets, ambient
from aioflow.model.runtime.context import CONTEXT_KEYS
from aioflow.model.undo.operators import undo_operator

if TYPE_CHECKING:
    from aioflow.engine.execution.workers.reader import Reader
    from aioflow.loading.loader import Changes, Folder

T = TypeVar("T")
DagsArgument = Iterable[DAG] | DAG | str | os.PathLike[str]


class Source:
    def __init__(self, dags: DagsArgument, airflow_version: str | None, resources: Mapping[str, Any]) -> None:
        self.path = Path(dags).absolute() if isinstance(dags, str | os.PathLike) else None
        self.dags: list[DAG] = []
        self.folder: Folder | None = None
        self.errors: list[Any] = []
        """A folder's files that did not load, each with `file`, `line` and `message`."""
        self.on_refresh: Callable[[], None] = lambda: None
        self.unpause = False
        """Whether a folder's DAGs are active until someone pauses them."""
        self.made_at = time.time()
        self.name = ""
        """What the other processes know this one by. Each start of the engine gives it a new one."""
        self.needs_resources = True
        """Whether a task that lacks one is an error, as it is unless another process may be meant to run it."""
        self._airflow_version = airflow_version
        self._resources = resources
        self._reader: Reader | None = None
        if clashes := sorted(set(resources).intersection(CONTEXT_KEYS)):
            raise InvalidRequest(f"A resource cannot be called {clashes[0]!r}, which is a context key. Rename it.")
        if not isinstance(dags, str | os.PathLike):
            self.dags = _listed(dags)

    @classmethod
    def none(cls) -> "Source":
        return cls((), None, {})

    @property
    def start_paused(self) -> bool:
        return self.path is not None and self.path.is_dir()

    async def load(self, secrets: Secrets) -> None:
        """A broken DAG that was named outright is an error. In a folder it is reported, and the rest load."""
        if self.path is None:
            await self._check_objects()
            return
        if not self.path.exists():
            raise InvalidRequest(f"There is no file or folder {self.path}. Give DAG objects, a DAG file or a folder.")
        self._reader, self.folder = await _in_own_thread(secrets, partial(self._open, asyncio.get_running_loop()))
        await self.refresh(secrets, patient=False)
        if self.errors and not self.start_paused:
            raise DagDefinitionError("\n".join(map(str, self.errors)))
        for dag in self.dags if not self.start_paused else ():
            self._check_resources(dag)

    async def aclose(self) -> None:
        if self._reader is not None:
            await self._reader.aclose()

    async def refresh(self, secrets: Secrets, expired: Collection[str] = (), patient: bool = True) -> "Changes":
        """Load the files that are new, `expired` or changed."""
        assert self.folder is not None
        changes = await _in_own_thread(secrets, partial(self.folder.refresh, expired, patient))
        for error in changes.errors if self.start_paused else ():
            if error not in self.errors:
                log(
                    logging.ERROR,
                    "a DAG file did not load",
                    file=str(error.file),
                    line=error.line,
                    reason=error.message,
                )
        self.dags, self.errors = changes.dags, changes.errors
        self.on_refresh()
        return changes

    async def reread(self, secrets: Secrets, files: Collection[str]) -> bool:
        """Run Airflow files again, and tell whether any has come out differently. `refresh` takes that in."""
        assert self.folder is not None
        return bool(files) and await _in_own_thread(secrets, partial(self.folder.reread, files))

    def _open(self, loop: asyncio.AbstractEventLoop) -> tuple["Reader", "Folder"]:
        from aioflow.engine.execution.workers.reader import Reader
        from aioflow.loading.loader import Folder

        assert self.path is not None
        return (reader := Reader(loop)), Folder(self.path, reader=reader, airflow_version=self._airflow_version)

    async def _check_objects(self) -> None:
        seen: dict[str, DAG] = {}
        async for dag in paced(self.dags):
            if not isinstance(dag, DAG):
                raise DagDefinitionError(
                    f"Engine takes DAGs, not {dag!r}. If that is a @dag function, call it: Engine([pipeline()]). "
                    "A file or a folder is given by itself, not in a list."
                )
            for each in (dag, *dag.subdags):
                if seen.setdefault(each.dag_id, each) is not each:
                    raise DagDefinitionError(f"Two DAGs have the id {each.dag_id!r}. Rename one of them.")
                each.validate()
                self._check_resources(each)
                for warning in each.warnings:
                    log(logging.WARNING, warning)
        self.dags = list(seen.values())

    def _check_resources(self, dag: DAG) -> None:
        for task in dag.task_dict.values() if self.needs_resources else ():
            undo = task.undo_with and undo_operator(task.undo_with, dag)
            for name in (*task.unfilled_parameters(), *(undo.unfilled_parameters() if undo else ())):
                if name not in self._resources:
                    raise DagDefinitionError(
                        f"Nothing fills the parameter {name!r} of task {task.task_id!r} in DAG {dag.dag_id!r}. "
                        f"Pass it as an argument, give it a default, or add it to Engine(resources={{{name!r}: ...}})."
                    )


def _listed(dags: Iterable[DAG] | DAG) -> list[DAG]:
    if not isinstance(dags, DAG | Iterable):
        advice = "Call a @dag function first." if callable(dags) else "For no DAGs, leave the argument out."
        raise DagDefinitionError(f"Engine takes DAGs, a file or a folder, not {dags!r}. {advice}")
    return [dags] if isinstance(dags, DAG) else list(dags)


async def _in_own_thread(secrets: Secrets, load: Callable[[], T]) -> T:
    def in_thread() -> T:
        ambient.set(secrets)
        return load()

    return await anyio.to_thread.run_sync(in_thread, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
