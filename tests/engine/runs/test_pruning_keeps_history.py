"""Runs read the same of earlier runs whether or not those have been pruned."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from support.embedding import single
from support.insides import count

from aioflow import DAG, Asset, Engine, task
from aioflow.model.deadline import DeadlineAlert, DeadlineCallback, DeadlineReference
from aioflow.sensors import WaitSensor
from aioflow.testing import ThrowawayEngine

DAY = 86400
START = datetime(2030, 1, 1, tzinfo=UTC)
FEED = Asset("feed")


async def history_as_read(seed, schedule, prune):
    read = {}

    def chance(ti, what, share):
        return random.Random(f"{seed} {ti.run.logical_date} {what}").random() < share

    @task
    async def look(ti, prev_data_interval_end_success):
        previous = [await ti.get_previous_dagrun(state) for state in (None, "success", "failed")]
        read[ti.run.logical_date] = [
            prev_data_interval_end_success,
            [run and run.logical_date for run in previous],
            [await ti.xcom_pull("load", key=key, include_prior_dates=True) for key in ("return_value", "rare", "big")],
            [await ti.xcom_pull("part", map_indexes=index, include_prior_dates=True) for index in range(2)],
        ]

    @task
    async def load(ti):
        for key, padding in (("rare", ""), ("big", " " * 1000)):
            if chance(ti, key, 0.15):
                ti.xcom_push(key, f"{ti.run.logical_date}{padding}")
        assert chance(ti, "succeeds", 0.6)
        return ti.run.logical_date if chance(ti, "returns", 0.6) else None

    @task
    async def part(number, ti):
        return ti.run.logical_date if chance(ti, number, 0.3) else None

    with DAG("d", schedule=schedule, start_date=START) as dag:
        # The extra hour keeps a late run from racing with one that starts at the same moment.
        late = WaitSensor(task_id="late", time_to_wait="{{ 9 * 1440 + 60 if logical_date.day % 11 == 0 else 0 }}")
        late >> look() >> [load(), part.expand(number=[0, 1])]
    async with ThrowawayEngine([dag, single(outlets=[FEED])]) as engine:
        for day in range(30):
            await engine.advance(hours=12)
            if schedule != "@daily" or day % 4 == 0:
                await engine.trigger("one" if schedule == [FEED] else "d")
            await engine.advance(hours=12)
            if prune:
                await engine.prune("1h")
        await engine.advance(days=10)
        return read, len((await engine.runs("d")).items)


@pytest.mark.sqlite
@pytest.mark.parametrize("schedule", [None, "@daily", [FEED]], ids=["manual", "scheduled", "asset"])
@pytest.mark.parametrize("seed", range(2))
async def test_live_and_coming_runs_read_what_they_would_have(seed, schedule):
    whole, all_runs = await history_as_read(seed, schedule, prune=False)
    pruned, kept_runs = await history_as_read(seed, schedule, prune=True)
    assert pruned == whole and len(whole) >= 30
    assert kept_runs < all_runs - 10


async def test_a_failure_still_holds_back_a_run_that_is_made_after_a_pruning(home, clock):
    async def fail():
        raise ValueError

    async with Engine([single(fail, depends_on_past=True)], home=home, clock=clock) as engine:
        await engine.trigger("one")
        await clock.advance(DAY)
        await engine.prune(0)
        await engine.trigger("one")
        await clock.advance(DAY)
        assert await engine.wait_counts() == {"past": 1}


async def test_a_run_dated_in_the_future_does_not_stand_for_the_past(home, clock):
    async def mark(ti):
        return [await ti.xcom_pull("only", include_prior_dates=True), ti.run_id]

    async with Engine([single(mark)], home=home, clock=clock) as engine:
        for run_id, days in (("older", -2), ("past", -1), ("future", 99)):
            await (await engine.trigger("one", run_id=run_id, logical_date=START + timedelta(days))).wait()
        await clock.advance(DAY)
        await engine.prune(0)
        assert await count(engine, "runs") == 2
        run = await engine.trigger("one", run_id="now")
        await run.wait()
        assert await run.xcom("only") == [[[None, "older"], "past"], "now"]


async def test_the_successes_that_a_deadline_averages_stay(home, clock):
    async def late():
        pass

    alert = DeadlineAlert(DeadlineReference.AVERAGE_RUNTIME(max_runs=3), timedelta(hours=1), DeadlineCallback(late))
    async with Engine([single(dag_options={"deadline": alert})], home=home, clock=clock) as engine:
        # Twice as many are held as are averaged, in case some are cleared.
        for _ in range(8):
            await engine.trigger("one")
            await clock.advance(DAY)
        assert (await engine.prune(0)).runs == 2
