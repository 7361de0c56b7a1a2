"""Questions that gather while their answerer is busy share its next turn.

On PostgreSQL, lookups with the same text then become one `LATERAL` statement. Planning a lookup takes ten times as long
as running it, and a kept plan goes stale as the tables grow.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")
_LARGEST_BATCH = 500


class Batches(Generic[Q, A]):
    """`answer` gives an answer or an error for each question. It has up to `at_once` batches at a time."""

    def __init__(self, answer: Callable[[list[Q]], Awaitable[list[A | Exception]]], at_once: int = 1) -> None:
        self._answer = answer
        self._at_once = at_once
        self._loop = asyncio.get_running_loop()
        self._waiting: list[tuple[Q, asyncio.Future[A]]] = []
        self._servers: dict[asyncio.Task[None], list[tuple[Q, asyncio.Future[A]]]] = {}

    async def ask(self, question: Q) -> A:
        if not self._servers or (not self._waiting and len(self._servers) < self._at_once):
            self._start_server()
        future: asyncio.Future[A] = self._loop.create_future()
        self._waiting.append((question, future))
        try:
            return await future
        except asyncio.CancelledError:
            self._drop_unwanted()
            raise

    async def finish(self, timeout: float | None = None) -> None:
        if self._servers:
            await asyncio.wait(self._servers, timeout=timeout)

    def _start_server(self) -> None:
        batch: list[tuple[Q, asyncio.Future[A]]] = []
        self._servers[self._loop.create_task(self._serve(batch), context=contextvars.Context())] = batch

    def _drop_unwanted(self) -> None:
        """A batch that nobody waits for may be on a connection that will never answer."""
        for server, batch in list(self._servers.items()):
            if batch and all(future.done() for _, future in batch):
                del self._servers[server]
                server.cancel()
                if self._waiting:
                    self._start_server()

    async def _serve(self, batch: list[tuple[Q, asyncio.Future[A]]]) -> None:
        me: Any = asyncio.current_task()
        try:
            while self._waiting:
                batch[:], self._waiting = self._waiting[:_LARGEST_BATCH], self._waiting[_LARGEST_BATCH:]
                try:
                    answers = await self._answer([question for question, _ in batch])
                except Exception as error:
                    answers = [error] * len(batch)
                for (_, future), answer in zip(batch, answers, strict=True):
                    if future.done():
                        continue
                    if isinstance(answer, Exception):
                        future.set_exception(answer)
                    else:
                        future.set_result(answer)
                if me not in self._servers:
                    return
        finally:
            self._servers.pop(me, None)
