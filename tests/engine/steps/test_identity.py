"""A replay never gets another call's result, in whatever order it makes its calls."""

import asyncio
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

import pytest
from support.steps import started, workflow

from aioflow import Engine, RunFailed, sleep, task

HOUR = 3600


@dataclass(frozen=True)
class Account:
    name: str

    @task
    async def read(self):
        return self.name


class Service:
    def __init__(self, name):
        self.name, self.reads = name, 0

    @task
    async def read(self):
        self.reads += 1
        return self.name


class Letter(StrEnum):
    A = "a"


async def echo(value):
    return value


def closure(name):
    @task
    async def read():
        return name

    return read


def default(name):
    @task
    async def read(value=name):
        return value

    return read


@task
async def setting(params):
    return params["name"]


async def reordered(home, clock, call, values):
    """What `call` gives for each value, in a replay that takes them in the other order."""
    orders = [[1, 0], [0, 1]]

    async def main():
        order = orders.pop()
        got = await asyncio.gather(*[asyncio.ensure_future(call(values[at])) for at in order])
        await sleep(HOUR)
        return [got[order.index(at)] for at in (0, 1)]

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(2 * HOUR)
        result = await run.result()
    assert not orders
    return result


@pytest.mark.parametrize(
    "step",
    [
        lambda name: Account(name).read,
        lambda name: Service(name).read.override(task_id=name),
        lambda name: task(partial(echo, name)),
        closure,
        default,
    ],
    ids=["self", "task_id", "partial", "closure", "default"],
)
async def test_steps_that_are_bound_to_other_values_keep_their_own_results(home, clock, step):
    assert await reordered(home, clock, lambda name: step(name)(), "ab") == ["a", "b"]


@pytest.mark.parametrize(
    "step",
    [
        lambda name: Service(name).read,
        lambda name: closure([name]),
        lambda name: setting.override(params={"name": name}),
        {"a": closure("a"), "b": closure("b")}.get,
        {"a": task(lambda: "a", task_id="read"), "b": task(lambda: "b", task_id="read")}.get,
    ],
    ids=["self", "closure", "override", "factory", "functions"],
)
async def test_steps_that_cannot_be_told_apart_are_refused(home, clock, step):
    with pytest.raises(RunFailed, match=r"two different steps named '(read|setting)'"):
        await reordered(home, clock, lambda name: step(name)(), "ab")


@pytest.mark.parametrize(
    "values",
    [
        ([1], (1,)),
        ({1: 0}, {"1": 0}),
        ("a", Letter.A),
        ({1}, frozenset({1})),
        ([(1,), [2]], [[1], (2,)]),
        (Account("a"), ["Account", {"name": "a"}]),
    ],
    ids=repr,
)
async def test_arguments_that_are_alike_in_json_keep_their_own_results(home, clock, values):
    async def show(value):
        return repr(value)

    first, second = await reordered(home, clock, task(show), values)
    assert (first, second) == tuple(map(repr, values))


async def test_the_state_of_a_service_may_change_between_replays(home, clock):
    service = Service("a")
    assert await reordered(home, clock, lambda _: service.read(), "ab") == ["a", "a"]
    assert service.reads == 2


async def test_an_argument_may_be_stored_as_another_type(home, clock):
    assert await reordered(home, clock, task(echo), [range(1), range(2)]) == [[0], [0, 1]]


@pytest.mark.parametrize("argument", [7, "text"])
async def test_a_renamed_step_keeps_its_results_and_its_idempotency_key(home, clock, argument):
    keys = []

    def version(**naming):
        @task(**naming, retries=1, retry_delay=HOUR)
        async def reserve(what, idempotency_key):
            keys.append(idempotency_key)
            assert len(keys) != 2
            return len(keys)

        async def main():
            results = [await reserve(argument) for _ in range(3)]
            await sleep(5 * HOUR)
            return results

        return workflow(main)

    async with Engine([version()], home=home, clock=clock) as engine:
        await started(engine, clock)
    for hours in (2, 5):
        async with Engine([version(task_id="hold", was="reserve")], home=home, clock=clock) as engine:
            await clock.advance(hours * HOUR)
            run = await engine.get_run("d", "r")
            if hours == 5:
                assert (await run.info()).state == "success"
                assert await run.result() == [1, 3, 4]
    assert keys[1] == keys[2] and len(set(keys)) == 3
