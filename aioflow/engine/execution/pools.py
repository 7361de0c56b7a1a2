"""Pools: named numbers of slots that tasks share."""

from functools import partial
from typing import Any

from aioflow.core.admission import DEFAULT_POOL
from aioflow.engine.runs.names import check_name, check_unchanged
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.commands import command, query
from aioflow.exceptions import InvalidRequest
from aioflow.store.database import storable
from aioflow.store.schema import POOLS


class Pools(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.sizes: dict[str, int] = {}

    async def restore(self) -> None:
        for pool in await self.store.settings.pools():
            self.resize(pool.name, pool.slots)

    def resize(self, name: str, slots: int) -> None:
        """In memory only. -1 means no limit."""
        self.sizes[name] = slots
        self.admission.resize(self.admission.pool(name), slots if slots >= 0 else 2**62)

    @command("set_pools")
    def set_pools(self, entries: list[list[Any]], replacing: dict[str, int] | None = None) -> None:
        check_unchanged("pool", replacing, ({DEFAULT_POOL: -1} | self.sizes).get)
        for name, slots, _ in entries:
            check_name("pool's name", name)
            if type(slots) is not int or not -1 <= slots < 2**31:
                raise InvalidRequest(
                    f"The pool {name!r} needs a whole number of slots, or -1 for no limit, not {slots!r}."
                )
        for name, slots, description in entries:
            undo = partial(self._restore_pool, name, slots, self.sizes.get(name))
            self.resize(name, slots)
            self.commits.put(POOLS, (name, slots, storable(str(description or ""))), undo)

    def _restore_pool(self, name: str, refused: int, before: int | None) -> None:
        if self.sizes.get(name) != refused:
            return
        if before is None:
            self._forget_pool(name)
        else:
            self.resize(name, before)

    def _forget_pool(self, name: str) -> None:
        self.resize(name, -1 if name == DEFAULT_POOL else 0)
        del self.sizes[name]

    @command("delete_pool")
    def delete_pool(self, name: str) -> bool:
        existed = name in self.sizes
        self._forget_pool(name)
        self.commits.drop(POOLS, storable(name))
        return existed

    @query("pool_use")
    def pool_use(self) -> dict[str, list[int]]:
        """Slots in use and tasks waiting, by pool."""
        pools = {name: self.admission.pool(name) for name in (DEFAULT_POOL, *self.sizes)}
        return {name: [pool.used, self.admission.waiting_for(pool)] for name, pool in pools.items()}
