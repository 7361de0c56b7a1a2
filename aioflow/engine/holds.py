"""Sensors in `poke` mode keep their coroutines, yet share checks and wake by events as parked ones do."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

from aioflow.engine.clock import resolve
from aioflow.engine.watches import Watches
from aioflow.model.checks import Answer
from aioflow.model.host import running
from aioflow.model.waits import Wait

if TYPE_CHECKING:
    from aioflow.engine.leader import Leader


class _Bell:
    """Rings once, when its key next fires."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.rung = False
        self.sleepers: set[asyncio.Future[Answer | None]] = set()


class Holds:
    def __init__(self, leader: "Leader", watches: Watches, expect: Callable[[str], None]) -> None:
        self._leader = leader
        self._watches = watches
        self._expect = expect
        # A bell lasts as long as some attempt listens to it.
        self._bells: WeakValueDictionary[str, _Bell] = WeakValueDictionary()
        self._listening: WeakKeyDictionary[object, _Bell] = WeakKeyDictionary()

    async def hold(self, wait: Wait) -> Answer | None:
        woken: asyncio.Future[Answer | None] = asyncio.get_running_loop().create_future()
        if wait.key is not None:
            return await self._hold_key(wait.key, wait.deadline, woken)
        self._watches.add(woken, wait)
        try:
            return await self._sleep(woken)
        finally:
            self._watches.remove(woken, wait)

    def ring(self, keys: Iterable[str]) -> None:
        for key in keys if self._bells else ():
            if (bell := self._bells.pop(key, None)) is not None:
                bell.rung = True
                for sleeper in bell.sleepers:
                    resolve(sleeper)

    async def _hold_key(self, key: str, deadline: float | None, woken: "asyncio.Future[Answer | None]") -> None:
        ti = running.get()
        bell = self._listening.get(ti)
        if bell is None or bell.rung or bell.key != key:
            # The key may have fired since the sensor looked, so it looks once more now that it is listening.
            self._listening[ti] = self._bells.get(key) or self._bells.setdefault(key, _Bell(key))
            self._expect(key)
            await self._leader.commits.committed()
            return
        timer = None if deadline is None else self._leader.timers.call_at(deadline, resolve, woken)
        bell.sleepers.add(woken)
        try:
            await self._sleep(woken)
        finally:
            bell.sleepers.discard(woken)
            if timer is not None:
                timer.cancel()

    async def _sleep(self, woken: "asyncio.Future[Answer | None]") -> Answer | None:
        with self._leader.host.asleep():
            return await woken
