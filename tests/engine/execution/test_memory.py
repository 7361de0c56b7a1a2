"""A try's large values are freed when its run ends, and not at the next full collection, or a timer's end."""

import asyncio
import gc
import tracemalloc

import pytest
from support.waiting import until

from aioflow import DAG, task

SIZE = 2**21


@task
async def make():
    return [b"x" * SIZE]


@task
async def copy(data):
    async with asyncio.timeout(3600):
        return data


@task
def fail(data):
    raise ValueError


@task
async def in_steps():
    await copy(await make())


SHAPES = {
    "plain": lambda: copy(make()),
    "mapped": lambda: copy.expand(data=make()),
    "failed": lambda: fail(make()),
    "callback": lambda: copy.override(on_success_callback=lambda context: None)(make()),
    "steps": in_steps,
}


@pytest.mark.parametrize(
    ("shape", "is_remote"), [(shape, False) for shape in SHAPES] + [(shape, True) for shape in list(SHAPES)[:-1]]
)
async def test_large_values_are_freed_at_once(engines, caplog, shape, is_remote):
    # The captured log would keep errors, with their frames.
    caplog.set_level("CRITICAL", "aioflow")
    with DAG("d") as dag:
        SHAPES[shape]()

    leader = await engines.start("leader", [dag], work=not is_remote)
    if is_remote:
        await engines.worker("worker", [dag])
    await (await leader.trigger(dag)).wait()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(4):
            await (await leader.trigger(dag)).wait()
        # The last commit may still be at hand.
        await until(lambda: tracemalloc.get_traced_memory()[0] < 3 * SIZE)
    finally:
        tracemalloc.stop()
        gc.enable()
