"""The updates of one asset that wait for one DAG. All are in the store, and memory holds at most a page of them."""

from collections import deque

from aioflow.engine.runs.commits import Commits
from aioflow.store.queries.assets import AssetQueries, Update
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import ASSET_QUEUE

# A backlog up to this size stays in memory, so that a DAG which keeps up needs no read.
CACHED, CACHED_BYTES = 1000, 2**20
# The most that is read at once, and so the most that one run gets.
PAGE, PAGE_BYTES = 10_000, 2**24


class Backlog:
    def __init__(self, commits: Commits, queries: AssetQueries, dag_id: str, key: str, count: int = 0) -> None:
        self._commits, self._queries = commits, queries
        self._owner = dag_id, key
        self.count = count
        self.oldest: deque[Update] = deque()
        """Those that are in memory."""
        self.read_to = 0
        """The id up to which the last read found every update."""
        self.page_was_full = False
        self._bytes = 0

    @property
    def in_memory(self) -> bool:
        return len(self.oldest) == self.count

    def add(self, update: Update, text: str) -> None:
        self._commits.put(ASSET_QUEUE, (*self._owner, update["id"], text))
        if self.in_memory:
            self.oldest.append(update)
            self._bytes += len(text)
            if self.count >= CACHED or self._bytes > CACHED_BYTES:
                self.unload()
        self.count += 1

    def pop(self) -> Update:
        update = self.oldest.popleft()
        self.count -= 1
        self._commits.drop(ASSET_QUEUE, *self._owner, update["id"])
        return update

    def discard(self, last_id: int) -> None:
        self._commits.execute(self._queries.discard_queued(*self._owner, last_id))

    def unload(self) -> None:
        self.oldest.clear()
        self._bytes = 0

    async def load(self, last_id: int, count: int) -> None:
        """Read the first page of the `count` updates up to `last_id`, which have been committed."""
        updates, self.page_was_full = await self._page(0, last_id)
        self.oldest = deque(updates)
        self.read_to = updates[-1]["id"] if self.page_was_full else last_id
        if not self.page_was_full:
            # A row that the store refused was counted too.
            self.count -= count - len(updates)

    async def count_from(self, since: float, last_id: int) -> int:
        count, above, more = 0, 0, True
        while more:
            updates, more = await self._page(above, last_id)
            count += sum(update["at"] >= since for update in updates)
            above = updates[-1]["id"] if more else above
        return count

    async def _page(self, above: int, last_id: int) -> tuple[list[Update], bool]:
        """The next updates in the store, and whether more follow."""
        return await read_with_retry(self._queries.queued, *self._owner, above, last_id, PAGE, PAGE_BYTES)
