"""The engine's methods for those who run it: health, held runs, pruning and backups."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from os import PathLike
from pathlib import Path

import anyio.to_thread

from aioflow.engine.api.base import EngineBase
from aioflow.engine.node.delays import Delays
from aioflow.engine.node.session import Session
from aioflow.engine.runs.audit import AuditTrail
from aioflow.engine.runs.retention import RunDeleter
from aioflow.engine.runs.run_commands import RunCommands
from aioflow.engine.support.commands import DECLARED
from aioflow.engine.support.config import retention, setting
from aioflow.exceptions import AirflowException, InvalidRequest, StoreError
from aioflow.model.support.access import ACTOR
from aioflow.secrets.masking import mask
from aioflow.store.backup import back_up
from aioflow.store.database import Row
from aioflow.store.pages import COUNT_LIMIT
from aioflow.store.pruning import Pruned, Pruning
from aioflow.store.sqlite import SqliteDatabase

# Seconds after which a store or a leader that has not answered counts as down.
STORE_TIMEOUT = 2.0
LEADER_TIMEOUT = 5.0
WARNINGS_TIMEOUT = 2.0
_ADOPTED_AT_ONCE = 200
_UNDOS_NAMED = 10


@dataclass(frozen=True, slots=True)
class Health:
    """What `engine.health()` found.

    - `ok`: a trigger would be accepted and run. If not, `problems` says why.
    - `store_ok`: the store answers reads, and in the leader also commits.
    - `role`: `leader`, `follower`, `worker`, `client` or `stopped`.
    - `warnings`: failing handlers in this process, held runs, failed undos, runs whose DAG is missing, runs that wait
      for a missing, paused or full DAG, stopped tasks that still run, work that has waited ten minutes for a slot or a
      limit, deadlocks, broken schedules, callbacks that ran out of time, and tasks that no process can take.
    """

    ok: bool
    """Whether a trigger would be accepted and run."""
    store_ok: bool
    role: str
    """leader, follower, worker, client or stopped."""
    problems: tuple[str, ...] = ()
    """Why it is not `ok`."""
    warnings: tuple[str, ...] = ()
    """Faults that a restart would not mend: failing handlers, stuck work, and runs that are held or lack their DAG."""


class MaintenanceMethods(EngineBase):
    async def health(self, *, ask_leader: bool = True) -> Health:
        """It never raises, and answers within a few seconds whatever is down.

        A process that does not lead asks the leader for its warnings, through the store. A frequent probe that reads
        only `ok` can save that with `ask_leader=False`, and then writes nothing.
        """
        session = self._session
        if session is None or session.failure is not None:
            why = "The engine is not running." if session is None else mask(str(session.failure))
            return Health(False, False, "stopped", (why,))
        leader, problems, held = session.leader, [], {}
        of_leader: list[str] = []
        undos: list[Row] = []
        try:
            async with asyncio.timeout(STORE_TIMEOUT):
                held = await session.store.runs.held_counts()
                undos = await session.store.runs.failed_undos(_UNDOS_NAMED + 1)
                of_leader = await leader.delays.warnings() if leader else []
                # A process that may lead is about to, if nobody does.
                led = session.config.lead or (not session.leads_briefly and await session.election.is_taken())
        except (StoreError, TimeoutError, RuntimeError) as error:
            problems.append(str(error) or "The store does not answer.")
            led = True
        if leader is not None and leader.context.commits.fault is not None:
            problems.append(str(leader.context.commits.fault))
        if isinstance(database := session.store.database, SqliteDatabase) and database.damage is not None:
            problems.append(database.damage)
        store_ok = not problems
        if not led:
            problems.append("No engine leads this home, so no task runs.")
        elif session.follower.unanswered_for > LEADER_TIMEOUT:
            problems.append(f"The leader has answered no command for {session.follower.unanswered_for:.0f} s.")
        if ask_leader and leader is None and not problems:
            of_leader = await _warnings_of_leader(session)
        warnings = [
            f"The handler {name!r} is failing: {subscriber.error}"
            for name, subscriber in session.subscribers.by_name.items()
            if subscriber.error
        ]
        warnings += of_leader
        for dag_id, runs in held.items():
            noun, verb, whose, whom = ("run", "is", "its", "it") if runs == 1 else ("runs", "are", "their", "them")
            many = f"{runs:,}{' or more' * (runs == COUNT_LIMIT)}"
            warnings.append(
                f"{many} {noun} of DAG {dag_id!r} {verb} held, since the new code could repeat or bypass {whose} "
                f"work. `aioflow why {dag_id} RUN_ID` gives the reason, and `aioflow adopt {dag_id}` releases {whom}."
            )
        warnings += (
            f"The undo {undo!r} of run {run_id!r} of DAG {dag_id!r} has failed, so its work still stands. "
            "Clear it to try again, or mark it once you have dealt with that work."
            for dag_id, run_id, undo, _ in undos[:_UNDOS_NAMED]
        )
        warnings += ["More undos have failed, besides these."] if undos[_UNDOS_NAMED:] else []
        role = (
            "leader" if leader else "follower" if session.config.lead else "worker" if session.only_works else "client"
        )
        return Health(not problems, store_ok, role, tuple(map(mask, problems)), tuple(warnings))

    async def adopt(self, dag_id: str) -> int:
        """Release the DAG's held runs onto the code that is loaded now, and give their number.

        Added tasks that still lie ahead then run in them, even if that repeats work under another name.
        """
        keys = await self._store.runs.on_old_code(dag_id)
        released = 0
        for first in range(0, len(keys) or 1, _ADOPTED_AT_ONCE):
            released += await self._submit(
                RunCommands.adopt_runs, dag_id=dag_id, keys=keys[first : first + _ADOPTED_AT_ONCE]
            )
        return released

    async def stopped(self) -> None:
        """Wait until the `async with` block is left. Raises `EngineStopped` at once if the engine dies."""
        await self._running.ended()

    async def prune(self, older_than: timedelta | str, *, dry_run: bool = False) -> Pruned:
        """Delete the runs that ended that long ago, and events, signals and audit entries of that age.

        Text is such as "30d". The units are `s`, `min`, `h`, `d` and `w`. It works in small commits, beside other
        work. These stay:

        - For each DAG's next run and each live one, the runs that it may read: the latest, the latest success, the
          latest failure, the latest scheduled one, and the latest to have each XCom key. So keep dates and ids out of
          XCom keys.
        - A run that another waits on, or that has a callback due or a failed undo.
        - A child run that a retry or a repair of its parent may come back to.
        - Events that a named subscription has not passed.
        - Signals and asset updates that a live run may still wait for, and each asset's latest 1,000 updates.

        A pruned run's id is free again, and a backfill treats its date as never run. The schedule does not repeat it.
        SQLite reuses the freed space, and does not shrink its file.
        """
        age = setting("older_than", older_than, float("inf"), retention)
        if ACTOR.get() is not None and not dry_run:
            await self._submit(AuditTrail.announce_pruning, older_than=str(older_than))
        delete_runs = partial(self._submit, RunDeleter.delete_runs)
        return await Pruning(self._store, delete_runs, self._clock.now(), age, dry_run).run()

    async def backup(self, folder: str | PathLike[str], *, with_key: bool = False) -> None:
        """Copy the store into a new folder, which then serves as a home. Work goes on meanwhile.

        The key to its secrets is left out unless asked for, since whoever has both can read them.
        """
        database = self._store.database
        if not isinstance(database, SqliteDatabase):
            raise InvalidRequest("This store is on PostgreSQL. Back it up with pg_dump, and keep its secret key too.")
        key_file, target = self._running.secrets.vault.key_file, Path(folder).expanduser().absolute()
        await anyio.to_thread.run_sync(back_up, database.path, key_file if with_key else None, target)


async def _warnings_of_leader(session: Session) -> list[str]:
    # Otherwise questions would pile up behind a leader that has frozen.
    if session.follower.unanswered_for < WARNINGS_TIMEOUT:
        with suppress(TimeoutError, AirflowException):
            async with asyncio.timeout(WARNINGS_TIMEOUT):
                return list(await session.submit(DECLARED[Delays.warnings].name, {}))
    return ["The leader does not answer, so its warnings are missing."]
