"""Triggers and signals inside the caller's own PostgreSQL transaction: their rows and ours commit together."""

import asyncio
import hashlib
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Concatenate

from aioflow.engine.api.base import EngineBase, P
from aioflow.engine.api.inputs import Conf, Labels, RunAfter, encode_conf, encode_input, id_of, trigger_options
from aioflow.engine.api.named_schedules import schedule_arguments
from aioflow.engine.node.inbox import POSTED_RUN, POSTED_SCHEDULE, POSTED_SIGNAL
from aioflow.engine.runs.names import check_name
from aioflow.engine.runs.run_commands import RunCommands
from aioflow.engine.schedules.named_schedules import NamedSchedules
from aioflow.engine.support.commands import DECLARED, Envelope
from aioflow.engine.waits.signals import Signals
from aioflow.exceptions import InvalidRequest
from aioflow.model.dag import DAG
from aioflow.model.support.access import ACTOR, authorise
from aioflow.store.caller_transaction import CallerTransaction
from aioflow.store.records import timestamp


class Transaction:
    """The leader acts on these once the caller commits, and never if the caller rolls back.

    The connection must be to the store's database. If two open transactions use one run id with different `conf`, the
    first to commit wins, and the leader logs an error for the other.
    """

    def __init__(self, engine: EngineBase, connection: Any) -> None:
        self._engine = engine
        self._caller = CallerTransaction(engine._store, connection)

    async def trigger(
        self,
        dag_id: DAG | str,
        conf: Conf | None = None,
        run_id: str | None = None,
        logical_date: datetime | str | None = None,
        partition_key: str | None = None,
        *,
        labels: Labels | None = None,
        run_after: RunAfter | None = None,
    ) -> str:
        """Gives the run's id, for `engine.get_run` after the commit. A bad request is refused here, before it."""
        dag_id = id_of(dag_id)
        arguments: dict[str, Any] = {
            "dag_id": dag_id,
            "conf": encode_conf({} if conf is None else conf),
            "run_id": f"manual__{uuid.uuid4()}" if run_id is None else run_id,
            "logical_date": None if logical_date is None else timestamp(logical_date),
            "partition_key": partition_key,
            **trigger_options(labels, run_after, self._engine._clock),
        }
        await self._engine._submit(RunCommands.trigger, **arguments, dry_run=True)
        topic = _topic(POSTED_RUN, dag_id, arguments["run_id"])
        await self._post(topic, RunCommands.trigger, **arguments, vouched=True)
        return str(arguments["run_id"])

    async def send(self, name: str, payload: Any = None) -> None:
        """As `Engine.send`."""
        check_name("signal's name", name)
        text = encode_input("The signal's payload", payload)
        await self._post(_topic(POSTED_SIGNAL, name), Signals.send, name=name, payload=text)

    async def set_schedule(
        self,
        name: str,
        dag: DAG | str,
        schedule: str | timedelta | float,
        *,
        timezone: str = "UTC",
        conf: Conf | None = None,
        labels: Labels | None = None,
        catchup: bool = False,
        paused: bool = False,
    ) -> None:
        """A bad one is refused here, before the commit."""
        arguments = schedule_arguments(name, dag, schedule, timezone, conf, labels, catchup, paused)
        await self._engine._submit(NamedSchedules.set_schedule, **arguments, dry_run=True)
        await self._post(_topic(POSTED_SCHEDULE, name), NamedSchedules.set_schedule, **arguments, checked=True)

    async def delete_schedule(self, name: str) -> None:
        """As `Engine.delete_schedule`."""
        check_name("schedule's name", name)
        await self._post(_topic(POSTED_SCHEDULE, name), NamedSchedules.delete_schedule, name=name)

    async def _post(
        self, topic: str, handler: Callable[Concatenate[Any, P], Any], /, *_: P.args, **arguments: P.kwargs
    ) -> None:
        name = DECLARED[handler].name
        if (actor := ACTOR.get()) is not None:
            # Nobody would hear of the leader's refusal.
            authorise(actor, name)
        await self._caller.post(topic, Envelope.of(name, arguments, actor).encode())


async def posted_run(engine: EngineBase, dag_id: str, run_id: str) -> None:
    """Wait until the leader has taken up a trigger that a caller's transaction has committed, if there is one."""
    inbox = engine._store.inbox
    while posted := await inbox.first_about(_topic(POSTED_RUN, dag_id, run_id)):
        if not await engine._running.election.is_taken():
            # A pure client leads only while it has a command of its own. A repeat makes no second run.
            envelope = Envelope.decode(inbox.open(posted))
            with suppress(InvalidRequest):
                await engine._running.submit(envelope.name, envelope.arguments)
        await asyncio.sleep(0.005)


def _topic(kind: str, *names: str) -> str:
    """How a request's id begins, so that `get_run` can look for it and the leader can keep a topic in order."""
    return f"{kind} {hashlib.sha256(repr(names).encode()).hexdigest()}"
