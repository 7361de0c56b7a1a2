"""The engine's methods for watching: runs side by side, a log as it grows, and waiting for a change."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from aioflow.engine.api.listings import ListingMethods
from aioflow.engine.api.run import Run
from aioflow.engine.events.stream import Event, EventFilter, Events, concerns
from aioflow.engine.runs.names import suggest
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.support.names import split_iteration
from aioflow.model.values import codec
from aioflow.secrets.masking import mask
from aioflow.store.pages import NO_LIMIT
from aioflow.store.queries.tasks import LogChunk
from aioflow.store.records import Cell, RunInfo, TaskInfo
from aioflow.store.structure import Structure, ids_in_run

# A watcher that is more events behind than this assumes that its DAG has changed, and does not read them.
_WORTH_READING = 500
# A watcher of one DAG looks at other DAGs' events this often.
_POLL = 0.04
LOG_PIECE = 2**19


class LogPiece(NamedTuple):
    """Part of a log. `position` is the `after` of the next read."""

    text: str
    position: int
    more: bool


class OverviewMethods(ListingMethods):
    async def grid(self, runs: Sequence[RunInfo]) -> list[dict[str, Cell]]:
        """For each run, its tasks by id. Times are epoch seconds, and 0 until they come."""
        grid = await self._store.tasks.cells(runs)
        looping = {
            name: structure
            for name in {(run.dag_id, run.version) for run in runs}
            if (structure := await self._store.dags.structure(*name)) and structure.get("loops")
        }
        return [
            _over_iterations(structure, cells) if (structure := looping.get((run.dag_id, run.version))) else cells
            for run, cells in zip(runs, grid, strict=True)
        ]

    async def task_instance(self, run: Run, task_id: str, map_index: int = -1) -> TaskInfo:
        """One task instance of a run."""
        task_id = await self._store.history.latest(run._key, run.dag_id, task_id)
        for found in (await self.task_instances(run.dag_id, run.run_id, task_id=task_id, map_index=map_index)).items:
            return found.task
        page = await self.task_instances(run.dag_id, run.run_id, task_id=task_id, limit=1)
        if not page.items:
            others = list((await self._store.dags.structure_of(run._key, run.dag_id)).tasks_by_id)
            is_declared = task_id in others or task_id in (await self.dag_structure(run.dag_id)).tasks_by_id
            advice = "The DAG has it, but not for this run." if is_declared else suggest(task_id, others)
            raise AirflowNotFoundException(f"Run {run.run_id!r} has no task {task_id!r}. {advice}")
        indexes = "no map index" if page.items[0].task.map_index < 0 else f"a map index from 0 to {page.total - 1}"
        raise AirflowNotFoundException(f"Task {task_id!r} of run {run.run_id!r} takes {indexes}, not {map_index}.")

    async def xcoms(self, run: Run, task_id: str, map_index: int = -1, *, brief: bool = False) -> dict[str, Any]:
        """All that one instance has pushed, by key. It is not masked. With `brief`, a large value is cut short."""
        decode = codec.decode_start if brief else codec.decode
        task_id = await self._store.history.latest(run._key, run.dag_id, task_id)
        rows = await self._store.history.xcoms(run._key, task_id, map_index)
        texts = {key: text for row in rows for key, text in row.texts.items()}
        with await self._classes_of(run.dag_id):
            return dict(zip(texts, await codec.decode_in_turn(list(texts.values()), decode), strict=True))

    async def read_log(
        self, run: Run, task_id: str, map_index: int, try_number: int, after: int = 0, *, tail: bool = False
    ) -> LogPiece:
        """About 500,000 characters of a try's log, past a position that an earlier piece gave.

        With `tail` they are the last ones, and `more` says that some before them were left out.
        """
        instance = run._key, await self._store.history.latest(run._key, run.dag_id, task_id), map_index, try_number
        chunks: list[LogChunk] = []
        size, above, below, at_once = 0, after, NO_LIMIT, 4
        while size < LOG_PIECE:
            more = await self._store.tasks.log(*instance, above, below, at_once, backwards=tail)
            chunks += more
            size += sum(len(chunk.text) for chunk in more)
            if len(more) < at_once:
                break
            above, below = (above, more[-1].seq) if tail else (more[-1].seq, below)
            at_once = min(1000, 8 * at_once, max(1, (LOG_PIECE - size) * len(chunks) // max(size, 1)))
        chunks.sort()
        text = mask("".join(chunk.text for chunk in chunks))
        if tail and len(text) > LOG_PIECE:
            text = text[-LOG_PIECE:].partition("\n")[2] or text[-LOG_PIECE:]
        return LogPiece(text, chunks[-1].seq if chunks else after, size >= LOG_PIECE)

    async def event_range(self) -> tuple[int, int]:
        """The earliest `since=` that is sure to be kept, and the last `seq`."""
        return await self._store.events.range()

    async def next_change(self, after: int, dag_id: str | None = None, *, timeout: float) -> int:
        """Wait for an event past `after`, or for `timeout` real seconds, and give the last `seq`.

        It costs the same however fast events come, so it suits a display that reads the state afresh.
        """
        hub = self._running.hub
        async with Events(hub, None, EventFilter()):
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while 0 <= hub.last_seq - after <= _WORTH_READING and (commits := await hub.after(after)):
                        if dag_id is None or any(concerns(commit, dag_id) for commit in commits):
                            break
                        after = commits[-1].last_seq
                        await asyncio.sleep(_POLL)
            return hub.last_seq

    async def event_batches(
        self,
        dag_id: str | None = None,
        since: int | None = None,
        *,
        run_id: str | None = None,
        task_id: str | None = None,
        state: Collection[str] | None = None,
        follow: bool = True,
    ) -> AsyncGenerator[list[Event], None]:
        """Events as they gather, with an empty list at the start and after each quiet half second.

        Without `follow` it ends at the last event that there was when it began.
        """
        end = 2**63 if follow else (await self.event_range())[1]
        queue: asyncio.Queue[list[Event]] = asyncio.Queue(1)

        async def pump() -> None:
            async for first in events:
                if first.seq > end:
                    break
                await queue.put([first, *(event for event in events.at_hand() if event.seq <= end)])

        async with Events(self._running.hub, since, EventFilter(dag_id, run_id, task_id, state)) as events:
            pumping = asyncio.ensure_future(pump())
            try:
                yield []
                while not queue.empty() or not (pumping.done() or events.position >= end):
                    batch: list[Event] = []
                    with suppress(TimeoutError):
                        async with asyncio.timeout(0.5 if follow else 0.01):
                            batch = await queue.get()
                    yield batch
                    await asyncio.sleep(0)
                if pumping.done():
                    pumping.result()
            finally:
                pumping.cancel()


def _over_iterations(structure: Structure, cells: dict[str, Cell]) -> dict[str, Cell]:
    """One cell for each task of a loop, which sums up its iterations as a mapping's does its instances."""
    parts: dict[str, list[Cell]] = {}
    states = ((task_id, cell.state) for task_id, cell in cells.items())
    for stored_id, task_id in ids_in_run(structure, states).items():
        if stored_id != task_id:
            parts.setdefault(task_id, []).append(cells.get(stored_id) or Cell("", 0, 0, 0))
    summed = {task_id: cell for task_id, cell in cells.items() if not split_iteration(task_id)[1]}
    return summed | {task_id: Cell.summing(some) for task_id, some in parts.items()}
