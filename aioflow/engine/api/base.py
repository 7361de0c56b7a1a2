"""What the engine's public methods share: the store to read, and a way to send commands."""

from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from aioflow.engine.node.session import Session
from aioflow.engine.support.clock import Clock
from aioflow.engine.support.commands import DECLARED
from aioflow.exceptions import EngineStopped, InvalidRequest
from aioflow.model.host import on_loop
from aioflow.model.support.access import ACTOR
from aioflow.model.support.importing import folder_packages
from aioflow.model.values.stored_objects import classes_beside
from aioflow.store.store import Store

P = ParamSpec("P")
R = TypeVar("R")
Reply = Coroutine[Any, Any, R]


class EngineBase:
    _clock: Clock
    _session: Session | None = None

    @property
    def _running(self) -> Session:
        session = self._session
        if session is None:
            raise EngineStopped("The engine is not running. Make this call inside `async with Engine(...) as engine`.")
        if session.failure is not None:
            raise session.failure
        if on_loop() not in (session.loop, None):
            raise InvalidRequest(
                "This engine runs on another event loop. Await it from an `async def` on that loop, "
                "or use aioflow.Client in a thread or a `def` endpoint."
            )
        return session

    @property
    def _store(self) -> Store:
        return self._running.store

    async def _classes_of(self, dag_id: str) -> AbstractContextManager[None]:
        """For a block that decodes what the DAG's tasks have stored."""
        structure = await self._store.dags.structure(dag_id) if folder_packages else None
        return classes_beside(structure.get("fileloc", "") if structure else "")

    @overload
    def _submit(
        self, handler: Callable[Concatenate[Any, P], Reply[R]], /, *_: P.args, **arguments: P.kwargs
    ) -> Reply[R]: ...

    @overload
    def _submit(self, handler: Callable[Concatenate[Any, P], R], /, *_: P.args, **arguments: P.kwargs) -> Reply[R]: ...

    def _submit(self, handler: Callable[..., Any], /, *unnamed: Any, **arguments: Any) -> Reply[Any]:
        """Have the leader, in this process or another, call a declared handler."""
        assert not unnamed, "A command's arguments are stored by name."
        return self._running.submit(DECLARED[handler].name, arguments, ACTOR.get())
