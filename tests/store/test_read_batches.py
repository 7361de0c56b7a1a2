"""Reads that share a visit to the database each get their own answer."""

import asyncio

import pytest
from support.insides import database_of

from aioflow import Engine
from aioflow.exceptions import InvalidRequest
from aioflow.model.support.batches import Batches

POOLS = "SELECT slots FROM pools WHERE name IN (?,?) AND slots > ? ORDER BY slots DESC"


async def test_each_read_of_a_burst_gets_its_own_rows_or_its_own_error(home):
    async with Engine(home=home) as engine:
        for size in range(1, 5):
            await engine.set_pool(f"p{size}", size)
        database = database_of(engine)
        asked = [("p1", "p3", 0), ("p4", "p2", 0), ("none", "p1", 1), ("p1", "p2", 2**64), ("p4", "p\0", 0)]
        for reads in asked, asked[:3], asked[:3] * 5:
            found = await asyncio.gather(
                *(database.read([(POOLS, values)], urgent=True) for values in reads),
                database.read_to_change([(POOLS, asked[2]), (POOLS, asked[0])]),
                database.read_to_change([(POOLS, asked[1]), (POOLS, asked[0])]),
                return_exceptions=True,
            )
            assert found[:3] == [[[(3,), (1,)]], [[(4,), (2,)]], [[]]]
            assert found[-2:] == [[[], []], [[(4,), (2,)], [(3,), (1,)]]]
            if reads is asked:
                assert isinstance(found[3], InvalidRequest) and found[4] == [[(4,)]]


async def test_a_batch_that_nobody_waits_for_does_not_hold_up_the_next():
    sizes, began = [], asyncio.Event()

    async def answer(reads):
        sizes.append(len(reads))
        if not began.is_set():
            began.set()
            await asyncio.Future()
        return [[[("row",)]]] * len(reads)

    batches = Batches(answer)
    stuck = asyncio.create_task(batches.ask("question"))
    await began.wait()
    later = asyncio.gather(*(batches.ask("question") for _ in range(3)))
    await asyncio.sleep(0)
    stuck.cancel()
    assert await later == [[[("row",)]]] * 3 and sizes == [1, 3]
    with pytest.raises(asyncio.CancelledError):
        await stuck
