"""Labels and `run_after`."""

from datetime import UTC, datetime, timedelta
from itertools import combinations

import pytest
from support.embedding import single

from aioflow import DAG, Engine, InvalidRequest, Limit, task
from aioflow.operators.trigger_dagrun import TriggerDagRunOperator
from aioflow.sensors import SignalSensor

pytestmark = pytest.mark.anyio
HOUR = timedelta(hours=1)


def noting(dag_id="one", task_options=None, **options):
    ran = []
    with DAG(dag_id, **options) as dag:

        @task(**task_options or {})
        async def note(run_id):
            ran.append(run_id)

        note()
    return dag, ran


def waiting(**options):
    with DAG("waits", **options) as dag:
        SignalSensor(task_id="wait", name="go-{{ run_id }}", timeout=timedelta(days=900))
    return dag


async def ids(engine, *dag_id, **filters):
    page = await engine.runs(*dag_id, **filters)
    assert page.total == len(page.items)
    return [run.run_id for run in page.items]


@pytest.mark.parametrize("common", [1, 2, 5000])
async def test_runs_are_found_by_all_their_labels_together_with_other_filters(home, clock, monkeypatch, common):
    monkeypatch.setattr("aioflow.store.queries.listings.runs._COMMON_LABEL", common)
    one, waits = single(), waiting()
    async with Engine([one, waits], home=home, clock=clock) as engine:
        await engine.trigger(one, run_id="a", labels={"customer": "c7", "plan": "pro"}, logical_date="2020-01-02")
        await engine.trigger(one, run_id="b", labels={"customer": "c7"}, logical_date="2020-01-01")
        await engine.trigger_many(waits, [None], run_ids=["c"], labels={"customer": "c7", "plan": "free"})
        await engine.trigger(waits, run_id="d", labels={"plan": "c7"})
        again = await engine.trigger(one, run_id="b", labels={"customer": "c8"})
        await clock.advance(1)
        c7 = {"customer": "c7"}
        assert (await again.info()).labels == c7
        assert await ids(engine, labels=c7) == ["c", "b", "a"]
        assert await ids(engine, "one", labels=c7) == ["a", "b"]
        assert await ids(engine, labels=c7 | {"plan": "pro"}) == ["a"]
        assert await ids(engine, labels=c7, states=["running"]) == ["c"]
        assert await ids(engine, "one", labels=c7, states=["running"]) == []
        assert await ids(engine, labels=c7, dates={"logical_date": (None, datetime(2020, 1, 1, tzinfo=UTC))}) == ["b"]
        assert await ids(engine, labels={"customer": "c8"}) == []
        page = await engine.runs(labels=c7, order="run_id", limit=1, offset=1)
        assert ([run.run_id for run in page.items], page.total) == (["b"], 3)
        searches = [(None, c7), ("one", c7), (None, c7 | {"plan": "pro"}), ("waits", c7 | {"plan": "pro"})]
        assert [(await engine.runs(dag_id, labels=labels, limit=0)).total for dag_id, labels in searches] == [
            3,
            2,
            1,
            0,
        ]


@pytest.mark.parametrize("most", [3, 5])
async def test_any_mix_of_labels_finds_exactly_the_runs_that_have_them_all(home, clock, most):
    mixes = [names for count in range(1, 6) for names in combinations("abcde", count)]
    made = ["".join(names) for names in mixes if len(names) <= most]
    async with Engine([single()], home=home, clock=clock) as engine:
        for run_id in made:
            await engine.trigger("one", run_id=run_id, labels=dict.fromkeys(run_id, "x"))
        for names in mixes:
            labels, expected = dict.fromkeys(reversed(names), "x"), [each for each in made if set(names) <= set(each)]
            assert await ids(engine, labels=labels) == expected[::-1]
            assert (await engine.runs("one", labels=labels, limit=1)).total == len(expected)


async def test_child_runs_inherit_labels_and_pruning_takes_them_along(home, clock):
    with DAG("parent") as parent:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="one", trigger_run_id="of-{{ run_id }}")
    async with Engine([parent, single()], home=home, clock=clock) as engine:
        await engine.trigger(parent, run_id="top", labels={"customer": "c7"})
        await clock.advance(HOUR)
        assert await ids(engine, labels={"customer": "c7"}) == ["of-top", "top"]
        await engine.trigger(parent, run_id="later")
        await clock.advance(1)
        await engine.prune(timedelta(minutes=1))
        assert await ids(engine, labels={"customer": "c7"}) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": ["a"]}, "labels must be a dict"),
        ({"labels": {"id": 7}}, "value of the label 'id' must be printable text"),
        ({"labels": {"a=b": "c"}}, "without the `=`"),
        ({"labels": {str(n): "x" for n in range(33)}}, "up to 32"),
        ({"run_after": "soon"}, "run_after cannot be 'soon'"),
        ({"run_after": "5m"}, "such as 30d, 12h or 90min"),
        ({"run_after": float("nan")}, "run_after cannot be nan"),
        ({"run_after": 1.8e9}, "under 30 years"),
    ],
)
async def test_bad_options_are_refused(home, options, words):
    async with Engine([single()], home=home) as engine:
        with pytest.raises(InvalidRequest, match=words):
            await engine.trigger("one", **options)
        assert await ids(engine) == []


async def test_a_delayed_run_holds_no_slot_and_starts_on_time_after_a_restart(home, clock):
    dag, ran = noting(max_active_runs=1, task_options={"depends_on_past": True})
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger(dag, run_id="second", run_after="2h")
        first = await engine.trigger(dag, run_id="first", run_after=3600, logical_date="2020-01-01")
        await (await engine.trigger(dag, run_id="now", run_after=-5)).wait()
        assert "waits for its run_after" in await engine.explain("one", "first")
        assert (await first.info()).run_after.timestamp() == clock.now() + 3600
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger_many(dag, [None, None], run_ids=["x", "y"])
        await clock.advance(3599)
        assert ran == ["now", "x", "y"]
        await clock.advance(1)
        assert ran[3:] == ["first"]
    await clock.advance(5 * HOUR)
    async with Engine([dag], home=home, clock=clock) as engine:
        assert await (await engine.get_run("one", "second")).wait() == "success"


async def test_a_run_that_comes_due_waits_its_turn_and_a_cancelled_one_leaves_the_counts_right(home, clock):
    async with Engine([waiting(max_active_runs=1)], home=home, clock=clock) as engine:
        due, cancelled, failed = await engine.trigger_many("waits", [None] * 3, run_ids=["a", "b", "c"], run_after=HOUR)
        await cancelled.cancel()
        await failed.fail()
        await engine.trigger("waits", run_id="busy")
        await clock.advance(2 * HOUR)
        assert "max_active_runs is 1" in await engine.explain("waits", due.run_id)
        await engine.trigger("waits", run_id="last")
        for run_id in "busy", "a", "last":
            assert await ids(engine, states=["running"]) == [run_id]
            await engine.send(f"go-{run_id}")
            await clock.advance(1)
        assert await ids(engine, states=["failed"]) == ["c", "b"]


async def test_a_client_can_delay_a_run_while_no_engine_runs_and_a_pause_still_holds_it(home, clock):
    dag, ran = noting()
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.pause("one")
    async with Engine(home=home, clock=clock, lead=False) as client:
        await client.trigger("one", run_id="a", run_after=HOUR, labels={"k": "v"})
        await client.trigger("one", run_id="b", run_after=3 * HOUR)
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(2 * HOUR)
        assert ran == []
        await engine.unpause("one")
        await clock.advance(1)
        assert ran == await ids(engine, labels={"k": "v"}) == ["a"]


async def test_a_delayed_run_neither_stops_pruning_nor_loses_its_signal(home, clock):
    async with Engine([single(), waiting()], home=home, clock=clock) as engine:
        late = await engine.trigger("waits", run_id="late", run_after=timedelta(days=30))
        await engine.send("go-late")
        await engine.trigger_many("one", [None] * 205)
        await clock.advance(1)
        await engine.trigger("one", run_id="past the first page")
        await clock.advance(timedelta(days=10))
        await engine.trigger("one", run_id="recent")
        await clock.advance(1)
        await engine.prune(timedelta(days=1))
        assert await ids(engine) == ["recent", "late"]
        await clock.advance(timedelta(days=20))
        assert (await late.info()).state == "success"


@pytest.mark.parametrize("limits", [[], [Limit("one", slots=1)], [Limit("one", slots=1, overlap="latest")]])
async def test_a_run_that_is_cancelled_and_cleared_still_waits_for_its_run_after(home, clock, limits):
    dag, ran = noting(limits=limits, max_active_runs=1)
    async with Engine([dag], home=home, clock=clock) as engine:
        later = await engine.trigger(dag, run_id="later", run_after=HOUR)
        await later.cancel()
        await (await engine.trigger(dag, run_id="now")).wait()
        assert await engine.clear_runs(states=["failed"]) == 1
        await clock.advance(HOUR / 2)
        assert "waits for its run_after" in await engine.explain("one", "later")
    async with Engine([dag], home=home, clock=clock) as engine:
        assert ran == ["now"]
        await clock.advance(HOUR)
        assert ran == ["now", "later"]
        await (await engine.trigger(dag)).wait()
