"""A run's task instances in the DAG's order, so that a page of them can be read without the rest."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain

from aioflow.core.records import MAPPED
from aioflow.model.states import FINISHED
from aioflow.store.database import Database, Query, Row, marks, storable
from aioflow.store.pages import check_page
from aioflow.store.queries.base import Queries
from aioflow.store.records import TaskInfo
from aioflow.store.rows import TASK_COLUMNS, RowCodec, RunRow, TaskRow
from aioflow.store.schema import IS_UNDO
from aioflow.store.structure import IN_GRAPH, DagStructure, declared_as, ids_in_run, left_out, loop_of

# How many runs' indexes are cached, for whoever is paging through them.
_KEPT = 4
_IDS_AT_ONCE = 500
_SINGLE = range(-1, 0)
# One row for each task: that of its only instance, or the one that stands for a whole mapped task.
_TASKS = f"SELECT task_id, CASE WHEN state = '{MAPPED}' THEN extra ELSE '' END AS mapping, state FROM tasks "
_TASKS += "WHERE run = ? AND map_index = -1"
_IN_GRAPH = f"{_TASKS} AND ({IN_GRAPH} OR {IS_UNDO})"
# A cached index holds while this and the run's row stay the same. Only a rename deletes some of a run's task rows, and
# it changes the run's row.
_OUTLINE = (
    f"WITH own AS ({_IN_GRAPH}) SELECT task_id, mapping, 0 FROM own WHERE state IN ('{MAPPED}', 'removed') "
    "UNION ALL SELECT '', '', count(*) FROM own"
)


class InstanceIndex:
    def __init__(self, indexes: dict[str, range]) -> None:
        self._ids, self._indexes = list(indexes), list(indexes.values())
        self._starts = list(accumulate(map(len, self._indexes), initial=0))
        self.total = self._starts[-1]

    def page(self, limit: int, offset: int) -> Iterator[tuple[str, range]]:
        """Task ids, each with those of its map indexes that are on the page."""
        starts, end = self._starts, min(offset + limit, self.total)
        for place in range(bisect_right(starts, offset) - 1, bisect_left(starts, end)):
            if shown := self._indexes[place][max(offset - starts[place], 0) : end - starts[place]]:
                yield self._ids[place], shown

    def page_by_index(self, limit: int, offset: int) -> Iterator[tuple[str, range]]:
        """The same if all tasks that are not mapped come first, then each index 0, and so on."""
        named = list(zip(self._ids, self._indexes, strict=True))
        plain = [each for each in named if each[1] and each[1][0] < 0]
        mapped = [each for each in named if each[1] and each[1][0] >= 0]
        yield from plain[offset : offset + limit]
        ranges = [indexes for _, indexes in mapped]
        first, last = (_shares(ranges, max(count - len(plain), 0)) for count in (offset, offset + limit))
        for (task_id, indexes), start, end in zip(mapped, first, last, strict=True):
            if end > start:
                yield task_id, indexes[start:end]


def _shares(ranges: list[range], count: int) -> list[int]:
    """How many of each range are among the `count` lowest indexes of all. In a tie, the earlier range wins."""

    def below(index: int) -> list[int]:
        return [min(max(index - each.start, 0), len(each)) for each in ranges]

    highest = max((each.stop for each in ranges), default=0)
    level = bisect_right(range(highest + 1), count, key=lambda index: sum(below(index))) - 1
    shares = below(level)
    for place in [place for place, each in enumerate(ranges) if level in each][: count - sum(shares)]:
        shares[place] += 1
    return shares


class RunInstanceQueries(Queries):
    def __init__(self, database: Database, codec: RowCodec) -> None:
        super().__init__(database, codec)
        self._kept: dict[int, tuple[object, InstanceIndex]] = {}

    async def page(
        self,
        run: RunRow,
        structure: DagStructure,
        only: str | None,
        only_index: int | None,
        limit: int,
        offset: int,
        by_index: bool = False,
    ) -> tuple[Iterator[TaskInfo], int]:
        """A page and the total, of all the run's tasks or of one. A task in a loop brings all its iterations."""
        check_page(limit, offset)
        index = await self._index(run, structure, only, only_index)
        page = list((index.page_by_index if by_index else index.page)(limit, offset))
        chosen = f"SELECT {TASK_COLUMNS} FROM tasks WHERE run = ? AND"
        reads: list[Query] = [
            (f"{chosen} task_id = ? AND map_index BETWEEN ? AND ?", (run.key, task_id, indexes[0], indexes[-1]))
            for task_id, indexes in page
            if indexes[0] >= 0
        ]
        unmapped = [task_id for task_id, indexes in page if indexes[0] < 0]
        for first in range(0, len(unmapped), _IDS_AT_ONCE):
            some = unmapped[first : first + _IDS_AT_ONCE]
            reads.append((f"{chosen} task_id IN ({marks(some)}) AND map_index = -1", (run.key, *some)))
        found = map(TaskRow._make, chain(*await self.database.read(reads) if reads else []))
        # A task may have expanded since the index was built.
        rows = {(row.task_id, row.map_index): row for row in found if row.state != MAPPED}
        slots = ((task_id, map_index) for task_id, indexes in page for map_index in indexes)
        if by_index:
            slots = (slot for slot in sorted(slots, key=lambda slot: slot[1]))
        info = self.codec.task_info
        return (info(rows[slot]) if slot in rows else TaskInfo(*slot, None) for slot in slots), index.total

    async def _index(
        self, run: RunRow, structure: DagStructure, only: str | None, only_index: int | None
    ) -> InstanceIndex:
        if only is not None and not loop_of(structure, declared_as(structure, only)):
            tasks = await self.rows(f"{_TASKS} AND task_id = ?", run.key, storable(only))
            ids = {only: only} if only in structure.tasks_by_id else {}
            return self._build(run, structure, ids, tasks, only, only_index)
        basis = run, structure, only, only_index, set(map(tuple, await self.rows(_OUTLINE, run.key)))
        built_on, index = self._kept.pop(run.key, (None, None))
        if index is None or built_on != basis:
            tasks = await self.rows(_IN_GRAPH, run.key)
            ids = ids_in_run(structure, ((task_id, state) for task_id, _, state in tasks))
            index = self._build(run, structure, ids, tasks, only, only_index)
        self._kept[run.key] = basis, index
        if len(self._kept) > _KEPT:
            del self._kept[next(iter(self._kept))]
        return index

    def _build(
        self,
        run: RunRow,
        structure: DagStructure,
        ids: dict[str, str],
        tasks: list[Row],
        only: str | None,
        only_index: int | None,
    ) -> InstanceIndex:
        made = {task_id: range(self.codec.mapped_length(extra)) if extra else _SINGLE for task_id, extra, _ in tasks}
        live, absent = run.state not in FINISHED, left_out(structure, run.logical_date, self.codec.run_facts(run.extra))
        ids |= {task_id: task_id for task_id in made if task_id not in ids}
        indexes = {
            task_id: made.get(task_id, _SINGLE)
            for task_id, declared_id in ids.items()
            if only in (None, task_id, declared_id) and (task_id in made or (live and declared_id not in absent))
        }
        if only_index is not None:
            indexes = {task_id: range(only_index, only_index + 1) for task_id, r in indexes.items() if only_index in r}
        return InstanceIndex(indexes)
