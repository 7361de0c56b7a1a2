"""A task leaves memory only if nothing would be lost, on every Python and loop."""

import asyncio
import contextlib
import types

import anyio
import pytest
from support.steps import started, states, workflow

from aioflow import Engine, receive

HOUR = 3600


async def plain():
    await receive("go")


async def gathered():
    await asyncio.gather(plain(), plain())


async def waited():
    await asyncio.wait([asyncio.create_task(plain())])


async def grouped():
    async with asyncio.TaskGroup() as group:
        group.create_task(plain())


async def grouped_by_anyio():
    async with anyio.create_task_group() as group:
        group.start_soon(plain)


async def generated(wait=plain):
    async def stream():
        yield await wait()

    async for _ in stream():
        pass


async def timed():
    async with asyncio.timeout(HOUR):
        await plain()


async def timed_by_anyio():
    with anyio.fail_after(HOUR):
        await plain()


async def scoped_by_anyio():
    with anyio.move_on_after(HOUR):
        await plain()


async def waited_for():
    await asyncio.wait_for(plain(), HOUR)


async def timed_in_a_generator():
    await generated(timed)


async def timed_in_a_stack():
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(asyncio.timeout(HOUR))
        await plain()


async def timed_behind_an_awaitable():
    class Later:
        def __await__(self):
            return (yield from timed().__await__())

    await Later()


async def driven(wait=plain):
    @types.coroutine
    def drive(inner):
        while True:
            awaited = next(inner)
            try:
                yield awaited
            except BaseException as error:
                inner.throw(error)

    await drive(wait().__await__())


async def timed_and_driven():
    await driven(timed)


async def working_in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.sleep(HOUR))
        await plain()


async def working_in_a_context():
    @contextlib.asynccontextmanager
    async def heartbeat():
        beating = asyncio.create_task(asyncio.sleep(HOUR))
        try:
            yield
        finally:
            beating.cancel()

    async with heartbeat():
        await plain()


IDLE = [plain, gathered, waited, grouped, grouped_by_anyio, generated, driven]
BUSY = [
    *(timed, timed_by_anyio, scoped_by_anyio, waited_for, timed_in_a_generator, timed_in_a_stack),
    *(timed_behind_an_awaitable, timed_and_driven, working_in_a_group, working_in_a_context),
]


@pytest.mark.parametrize("function", IDLE + BUSY)
async def test_only_a_task_that_just_waits_leaves_memory(home, clock, function):
    async def main():
        await function()

    async with Engine([workflow(main)], home=home, clock=clock, grace=0) as engine:
        run = await started(engine, clock)
        await clock.advance(60)
        assert (await states(run))["main"] == ("deferred" if function in IDLE else "running")
