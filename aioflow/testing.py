"""Tools for testing DAGs: a throwaway engine on a virtual clock, and fake resources."""

import tempfile
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self
from unittest.mock import call

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.run import Run
from aioflow.engine.api.variables import VariableInfo
from aioflow.engine.node.sources import DagsArgument
from aioflow.engine.support.virtual_clock import VirtualClock
from aioflow.exceptions import InvalidRequest
from aioflow.model.host import on_loop
from aioflow.model.settings.connection import Connection
from aioflow.model.states import RunState
from aioflow.store.sqlite import SqliteDatabase

__all__ = ["Fake", "ThrowawayEngine", "VirtualClock", "call", "in_turn"]


class ThrowawayEngine(Engine):
    """An engine on a virtual clock, whose store is deleted at the end. `AIOFLOW_DATABASE` cannot redirect it.

    `run.wait()` moves no clock, so use `finish` for a run that needs time to pass. `clock` is its `VirtualClock`.
    """

    def __init__(
        self,
        dags: DagsArgument = (),
        *,
        start: datetime | str = "2030-01-01",
        variables: Mapping[str, str] | None = None,
        connections: Mapping[str, Connection | str] | None = None,
        pools: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        """`start` sets the clock, and `pools` must name each pool that tasks use. Other options are `Engine`'s."""
        self._folder = tempfile.TemporaryDirectory(prefix="aioflow-")
        home = Path(self._folder.name)
        options = {"clock": VirtualClock(start), "grace": 2, "lead": True, **options}
        super().__init__(dags, home=home, database=f"sqlite:///{home / 'aioflow.db'}", **options)
        self.clock: VirtualClock = options["clock"]
        self._variables, self._connections, self._pools = variables or {}, connections or {}, pools or {}

    async def __aenter__(self) -> Self:
        if self._session is not None:
            raise InvalidRequest("This engine is already running. To stop and start it, use restart().")
        try:
            await self._store_settings()
            await self._start()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._folder:
            # A start or a restart that failed has left nothing to stop.
            if self._session is not None:
                await super().__aexit__(kind, error, traceback)

    async def advance(self, by: timedelta | float = 0, **units: float) -> None:
        """Let time pass, as in `advance(days=30)`. Everything that falls due on the way happens, in order."""
        await self.clock.advance((by if isinstance(by, timedelta) else timedelta(seconds=by)) + timedelta(**units))

    async def finish(self, run: Run, within: timedelta = timedelta(days=30)) -> RunState:
        """Let time pass until the run ends, and give its state. If it does not, fail with what it waits for."""
        clock = self.clock
        deadline = clock.now() + within.total_seconds()
        await clock.settle()
        while (state := (await run.info()).state) not in (RunState.SUCCESS, RunState.FAILED):
            leader = self._running.leader
            if leader is not None and any(not each.sleeping for each in leader.attempts.running):
                # Work that takes real time must not be overtaken by its own timeouts.
                await self.next_change(self._running.hub.last_seq, timeout=0.05)
                await clock.settle()
            elif (due := clock.next_deadline) <= deadline:
                await clock.advance(max(due - clock.now(), 0))
            else:
                why = await self.explain(run.dag_id, run.run_id)
                raise AssertionError(f"{run} does not end within {within}. {why}")
        return state

    async def restart(self, downtime: timedelta | float = 0) -> None:
        """Stop, let time pass with no engine, and start again on the same store."""
        await super().__aexit__(None, None, None)
        await self.clock.advance(downtime)
        await self._start()

    async def _store_settings(self) -> None:
        """By a client, since a scheduled task may need them the moment that the engine starts."""
        if self._variables or self._connections or self._pools:
            async with Engine(home=self._config.home, database=self._config.database, lead=False) as client:
                await client.set_variables(VariableInfo(key, value) for key, value in self._variables.items())
                await client.set_connections(self._connections)
                for name, slots in self._pools.items():
                    await client.set_pool(name, slots)

    async def _start(self) -> None:
        await super().__aenter__()
        database = self._store.database
        assert isinstance(database, SqliteDatabase)
        await database.forgo_syncs()


class Fake:
    """A resource with the methods that it is given: `Fake(charge={"id": 7}, refund=ConnectionError())`.

    An answer is returned, an exception is raised, and a function is called with the arguments.
    The methods are awaited in an `async def` task, and plain in a `def` task.

    `calls` lists the calls, each equal to one such as `call.charge(7)`. It is also an async context manager, so
    `per_attempt(lambda: fake)` stands in for a transaction.
    """

    def __init__(self, **answers: Any) -> None:
        self._answers = answers
        self.calls: list[Any] = []
        """Each equals such as `call.charge(7, currency="EUR")`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in vars(self).get("_answers", ()):
            raise AttributeError(f"This Fake has no method {name!r}. Give it an answer: Fake({name}=...).")

        def answer(*args: Any, **kwargs: Any) -> Any:
            self.calls.append(getattr(call, name)(*args, **kwargs))
            return _produce(self._answers[name], args, kwargs)

        async def answer_on_loop(*args: Any, **kwargs: Any) -> Any:
            result = answer(*args, **kwargs)
            return await result if hasattr(result, "__await__") else result

        return answer_on_loop if on_loop() else answer

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None


def in_turn(first: Any, *rest: Any) -> Callable[..., Any]:
    """An answer for a `Fake` that differs from call to call. The last one repeats."""
    answers = chain([first], rest, repeat((first, *rest)[-1]))
    return lambda *args, **kwargs: _produce(next(answers), args, kwargs)


def _produce(answer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(answer, BaseException) or (isinstance(answer, type) and issubclass(answer, BaseException)):
        raise answer
    return answer(*args, **kwargs) if callable(answer) else answer
