"""However many updates wait, and for whatever reason, each reaches exactly one run."""

import asyncio
import random

import pytest
from support.insides import cached_updates, set_limits
from support.scheduling import DAY, crash_image, runs_of, scheduled

from aioflow import DAG, Asset, AssetAlias, Engine
from aioflow.timetables import AssetAndTimeSchedule, AssetOrTimeSchedule, AssetTriggeredTimetable, CronTriggerTimetable

A, B, LATEST = Asset("a", "s3://bucket/a"), Asset("b"), AssetAlias("latest")


def consumer(schedule):
    async def work(triggering_asset_events, ti):
        await ti.host.sleep(10)
        return sorted(event.extra["n"] for events in triggering_asset_events.values() for event in events)

    return scheduled(schedule, work, max_active_runs=1)


async def taken(engine):
    return [await (await engine.get_run("d", run.run_id)).xcom("work") for run in await runs_of(engine)]


async def update(engine, asset, numbers):
    await asyncio.gather(*(engine.update_asset(asset, {"n": number}) for number in numbers))


@pytest.fixture
def small_pages(monkeypatch):
    set_limits(monkeypatch, backlog_cached=2, backlog_page=4)


async def test_a_busy_consumer_gets_all_that_came_meanwhile_in_its_next_run(home, clock):
    async with Engine([consumer(A)], home=home, clock=clock) as engine:
        await update(engine, A, [0])
        await update(engine, A, range(1, 1500))
        assert not cached_updates(engine, "d", A)
        await clock.advance(60)
        assert await taken(engine) == [[0], [*range(1, 1500)]]


@pytest.mark.parametrize("gated", [False, True])
async def test_what_one_run_cannot_take_needs_no_second_update_of_the_other_asset(home, clock, small_pages, gated):
    daily = AssetAndTimeSchedule(timetable=CronTriggerTimetable("@daily"), assets=A & B)
    dag = consumer(daily if gated else A & B)
    async with Engine([dag], home=home, clock=clock, grace=0) as engine:
        await update(engine, A, range(9))
        await update(engine, B, [9])
        await clock.settle()
        await update(engine, A, [10])
        image = crash_image(home)
    async with Engine([dag], home=image, clock=clock) as engine:
        await clock.advance(60)
        assert await taken(engine) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
        await update(engine, B, [11])
        await clock.advance(DAY)
        assert (await taken(engine))[3:] == [[10, 11]]


async def test_large_updates_are_split_by_their_size(home, clock, monkeypatch):
    set_limits(monkeypatch, backlog_page_bytes=1_000_000)
    async with Engine([consumer(A)], home=home, clock=clock) as engine:
        await engine.pause("d")
        for number in range(4):
            await engine.update_asset(A, {"n": number, "text": "x" * 600_000})
        await engine.unpause("d")
        await clock.advance(60)
        assert await taken(engine) == [[0, 1], [2, 3]]


async def test_single_updates_wait_on_disk_through_an_absence_and_a_pause(home, clock, small_pages):
    dag = consumer(AssetTriggeredTimetable(A, batch_asset_events=False))
    async with Engine([dag], home=home, clock=clock, grace=0) as engine:
        await update(engine, A, range(8))
        await clock.settle()
        assert "has 7 runs due, which wait because it has 1 running" in await engine.explain("d")
        image = crash_image(home)
    async with Engine([], home=image, clock=clock) as engine:
        await update(engine, A, range(8, 11))
        await engine.pause("d")
        await update(engine, A, range(11, 13))
    async with Engine([dag], home=image, clock=clock) as engine:
        assert (await engine.unpause("d")).runs == 12
        await clock.advance(600)
        assert await taken(engine) == [[number] for number in range(13)]


@pytest.mark.parametrize(
    "schedule",
    [A, AssetOrTimeSchedule(timetable=CronTriggerTimetable("0 9 * * *"), assets=A, batch_asset_events=False)],
)
async def test_unpausing_from_a_moment_leaves_out_the_updates_before_it(home, clock, small_pages, schedule):
    async with Engine([consumer(schedule)], home=home, clock=clock) as engine:
        await engine.pause("d")
        await update(engine, A, range(9))
        await clock.advance(60)
        since = clock.time
        assert (await engine.unpause("d", since=since, dry_run=True)).runs == 0
        await update(engine, A, [9])
        assert (await engine.unpause("d", since=since)).runs == 1
        await clock.advance(60)
        assert await taken(engine) == [[9]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "schedule",
    [A | B, A & B, LATEST | B, A | B | Asset.ref(name="a"), AssetTriggeredTimetable(A | B, batch_asset_events=False)],
    ids=["any", "all", "alias", "named twice", "one each"],
)
async def test_no_update_is_lost_or_repeated_among_pauses_and_restarts(home, clock, small_pages, schedule, seed):
    chance, numbers = random.Random(seed), iter(range(10_000))

    async def emit(outlet_events):
        for _ in range(chance.randrange(1, 8)):
            outlet_events[LATEST].add(A, {"n": next(numbers)})

    dags = [consumer(schedule), scheduled(None, emit, "maker", task={"outlets": [LATEST]})]
    for _ in range(3):
        async with Engine(dags, home=home, clock=clock, grace=0) as engine:
            for _ in range(6):
                await (await engine.trigger("maker")).wait()
                await update(engine, B, [next(numbers) for _ in range(chance.choice([0, 0, 1, 6]))])
                await chance.choice([engine.pause, engine.unpause, engine.unpause])("d")
                await clock.advance(chance.choice([0, 3, 25]))
    async with Engine(dags, home=home, clock=clock) as engine:
        await engine.unpause("d")
        await clock.advance(3000)
        # Under &, the last updates of one asset rightly wait for the other.
        await engine.pause("d")
        await (await engine.trigger("maker")).wait()
        await update(engine, B, [next(numbers)])
        await engine.unpause("d")
        await clock.advance(3000)
        assert [number for run in await taken(engine) for number in run] == [*range(next(numbers))]


async def test_health_names_a_paused_dag_for_which_many_updates_wait(home, clock, monkeypatch):
    monkeypatch.setattr("aioflow.engine.assets.queues.MANY_WAITING", 3)
    async with Engine([consumer(A)], home=home, clock=clock) as engine:
        await engine.pause("d")
        await update(engine, A, range(2))
        assert not (await engine.health()).warnings
        await update(engine, A, [2])
        [warning] = (await engine.health()).warnings
        assert "DAG 'd' is paused, and 3 updates of assets wait" in warning
        await clock.advance(1)
        await engine.unpause("d", since="now")
        await clock.advance(60)
        await engine.pause("d")
        assert (await taken(engine), (await engine.health()).warnings) == ([], ())


async def test_health_names_a_dag_whose_other_asset_never_comes(home, clock, monkeypatch):
    monkeypatch.setattr("aioflow.engine.assets.queues.MANY_WAITING", 3)
    async with Engine([consumer(A & B)], home=home, clock=clock) as engine:
        await update(engine, A, range(3))
        [warning] = (await engine.health()).warnings
        assert "DAG 'd' is not due, though 3 updates of assets wait" in warning


async def test_health_says_how_to_drop_the_updates_of_a_dag_that_is_gone(home, clock, monkeypatch):
    monkeypatch.setattr("aioflow.engine.assets.queues.MANY_WAITING", 3)
    async with Engine([consumer(A)], home=home, clock=clock):
        pass
    async with Engine([DAG("other")], home=home, clock=clock) as engine:
        await update(engine, A, range(3))
        [warning] = (await engine.health()).warnings
        assert "load it once with schedule=None" in warning
    async with Engine([DAG("d", schedule=None)], home=home, clock=clock):
        pass
    async with Engine([DAG("other")], home=home, clock=clock) as engine:
        await update(engine, A, range(3))
        assert (await engine.health()).warnings == ()
