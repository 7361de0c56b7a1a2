"""A line between the engine and a pilot. Both ends call the scheduler, which joins them."""

import asyncio
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed.comm import connect
from distributed.core import Status

# Named for the version of the messages, since a scheduler keeps the handler for as long as it runs.
OPERATION = "aioflow_line_1"
BEATS = 10


@dataclass(eq=False)
class _End:
    comm: Any
    peer: "_End | None" = None


def install_exchange(dask_scheduler: Any) -> None:
    """On the scheduler. It keeps nothing of what it passes on, and hangs up on one end when the other goes."""
    queued: dict[tuple[str, bool], list[_End]] = {}

    async def join(comm: Any, name: str, is_engine: bool) -> Any:
        end = _End(comm)
        try:
            if others := queued.get((name, not is_engine)):
                other = others.pop(0)
                end.peer, other.peer = other, end
                await (end if is_engine else other).comm.write(b"")
            else:
                queued.setdefault((name, is_engine), []).append(end)
            while (data := await comm.read()) and end.peer is not None:
                await end.peer.comm.write(data)
        except OSError:
            pass
        finally:
            comm.abort()
            if end.peer is not None:
                end.peer.comm.abort()
            else:
                queued[name, is_engine].remove(end)
            for key in (name, True), (name, False):
                if not queued.get(key, True):
                    del queued[key]
        return Status.dont_reply

    dask_scheduler.handlers.setdefault(OPERATION, join)


class Line:
    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._outbox: list[tuple[Any, ...]] = []
        self._to_write = asyncio.Event()
        self._silent_beats = 0
        self._why = "its connection closed"

    @classmethod
    async def call(cls, scheduler: str, arguments: Mapping[str, Any], name: str, is_engine: bool) -> "Line":
        """The engine waits here until a pilot has called too, and then speaks first."""
        comm = await connect(scheduler, **arguments)
        try:
            await comm.write({"op": OPERATION, "name": name, "is_engine": is_engine, "reply": False})
            if is_engine:
                await comm.read()
        except BaseException:
            comm.abort()
            raise
        return cls(comm)

    def send(self, *message: Any) -> None:
        self._outbox.append(message)
        self._to_write.set()

    def close(self) -> None:
        self._comm.abort()

    async def receive(self) -> list[tuple[Any, ...]]:
        messages: list[tuple[Any, ...]] = pickle.loads(await self._comm.read())
        self._silent_beats = 0
        return messages

    async def serve(self, on_message: Callable[..., None], beat: float, most_silent: int) -> str:
        """Pass messages until the line ends, and say why it did."""
        helpers = [asyncio.create_task(self._write()), asyncio.create_task(self._beat(beat, most_silent))]
        try:
            while True:
                for message in await self.receive():
                    on_message(*message)
        except OSError:
            return self._why
        finally:
            self.close()
            for helper in helpers:
                helper.cancel()

    async def _write(self) -> None:
        try:
            with suppress(OSError):
                while await self._to_write.wait():
                    self._to_write.clear()
                    messages, self._outbox = self._outbox, []
                    await self._comm.write(pickle.dumps(messages))
        finally:
            self.close()

    async def _beat(self, seconds: float, most_silent: int) -> None:
        """Beats are counted rather than seconds, so that a stall of this process is not blamed on the other."""
        while self._silent_beats < most_silent:
            await asyncio.sleep(seconds)
            self._silent_beats += 1
            self._to_write.set()
        self._why = f"it was silent for {seconds * most_silent:g} s"
        self.close()
