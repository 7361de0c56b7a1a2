"""Reading what a run's tasks publish, from any process. The store has the values, and events only say when to look."""

import asyncio
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from aioflow.engine.execution.host import awaiting_run
from aioflow.engine.runs.run_cache import no_such_run
from aioflow.exceptions import InvalidRequest
from aioflow.model.states import FINISHED
from aioflow.store.pages import NO_LIMIT
from aioflow.store.queries.messages import UPDATES_AT_ONCE, Update

if TYPE_CHECKING:
    from aioflow.engine.api.run import Run


async def update_batches(
    run: "Run", since: int, *, follow: bool = True, patience: float | None = None
) -> AsyncGenerator[list[Update], None]:
    """A batch is empty only if nothing has come for `patience` real seconds."""
    if type(since) is not int or not 0 <= since <= NO_LIMIT:
        raise InvalidRequest(f"since= takes the number of updates that you have seen, or 0, not {since!r:.80}.")
    while True:
        session = run._engine._running
        changed = session.hub.expect_end(run.dag_id, run.run_id, or_update=True)
        try:
            with await run._engine._classes_of(run.dag_id):
                state, batch = await session.store.updates.after(run._key, since)
            if state is None:
                raise no_such_run(run.dag_id, run.run_id)
            if batch:
                since = batch[-1].seq
                yield batch
            if len(batch) == UPDATES_AT_ONCE:
                continue
            if state in FINISHED or not follow:
                return
            with awaiting_run():
                await asyncio.wait([changed], timeout=patience)
            if not changed.done():
                yield []
        finally:
            session.hub.forget(run.dag_id, run.run_id, changed, or_update=True)
            if changed.done():
                # If the engine has stopped, the next turn says so.
                changed.exception()


async def count_updates(run: "Run") -> int:
    return await run._engine._store.updates.count(run._key)
