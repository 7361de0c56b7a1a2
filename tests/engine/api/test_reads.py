"""A read or a trigger gives the right answer or a clear refusal, on either store."""

import pytest
from support.embedding import single

from aioflow import DAG, Engine, task
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest

with DAG("d", tags=["ETL"]) as dag:

    @task
    async def work(ti):
        ti.log.info("working")
        return 7

    work()


async def test_a_pruned_run_does_not_read_as_an_empty_one(home, clock):
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await engine.trigger("d", run_id="latest")
        await clock.advance(10)
        assert (await engine.prune(0)).runs == 1
        for _ in ("its id is free", "another run has its id"):
            for read in (run.info, run.tasks, run.wait):
                with pytest.raises(AirflowNotFoundException, match="has no run 'r'"):
                    await read()
            for read in (run.xcom, run.log, run.tries):
                with pytest.raises(AirflowNotFoundException, match="has no run 'r'"):
                    await read("work")
            await engine.trigger("d", run_id="r")


async def test_a_search_finds_run_ids_in_any_script(home):
    async with Engine([dag], home=home) as engine:
        await engine.trigger_many("d", [{}] * 3, run_ids=["Überweisung-7", "ЩИ-8", "plain"])
        for word, found in (("Überweisung", "Überweisung-7"), ("überw", "Überweisung-7"), ("щи", "ЩИ-8")):
            assert [run.run_id for run in (await engine.runs(search=word)).items] == [found]


async def test_a_tag_matches_only_as_it_is_written(home):
    async with Engine([dag], home=home) as engine:
        assert [(await engine.dags(tags=[tag])).total for tag in ("ETL", "etl", "ET")] == [1, 0, 0]


@pytest.mark.parametrize("limit", [-1, 2**70, "10"])
async def test_a_bad_page_is_refused_by_every_listing(home, limit):
    async with Engine([dag], home=home) as engine:
        await engine.trigger("d", run_id="r")
        for listing in (engine.runs, engine.task_instances, engine.waits, engine.input_requests, engine.backfills):
            with pytest.raises(InvalidRequest, match="limit and offset"):
                await listing("d", limit=limit)
        with pytest.raises(InvalidRequest, match="limit and offset"):
            await engine.task_instances("d", "r", offset=limit)


async def test_an_id_that_is_not_unicode_is_not_blamed_on_the_disk(home):
    async with Engine([dag], home=home) as engine:
        with pytest.raises(AirflowNotFoundException):
            await engine.get_run("d", b"caf\xe9".decode(errors="surrogateescape"))


async def test_counting_the_waits_of_a_misspelt_dag_is_refused(home):
    async with Engine([dag], home=home) as engine:
        with pytest.raises(AirflowNotFoundException, match="no DAG 'dd'"):
            await engine.wait_counts("dd")


@pytest.mark.parametrize("date", ["0001-01-01", "9999-12-31T23:59:59"])
async def test_a_date_that_the_timetable_cannot_place_is_refused(home, date):
    with DAG("daily", schedule="@daily", is_paused_upon_creation=True) as daily:
        work()
    async with Engine([daily], home=home) as engine:
        with pytest.raises(InvalidRequest, match="DAG 'daily' has no interval for the logical date"):
            await engine.trigger("daily", logical_date=date)
        assert (await engine.runs("daily")).total == 0


async def test_notes_leave_out_the_engines_bookkeeping(home):
    async def noting(ti):
        ti.note = "checked"

    async with Engine([single(noting)], home=home) as engine:
        run = await engine.trigger("one")
        await run.wait()
        await run.clear()
        await run.wait()
        assert [(each.try_number, each.notes) for each in await run.tasks()] == [(2, {"note": "checked"})]


async def test_a_dags_last_start_counts_an_old_run_that_ran_again(home, clock):
    with DAG("d") as dag:
        task(dict, task_id="only")()
    async with Engine([dag], home=home, clock=clock) as engine:
        runs = []
        for _ in range(3):
            runs.append(await engine.trigger(dag))
            await clock.advance(3600)
        await runs[0].clear()
        await clock.advance(60)
        assert (await engine.get_dag("d")).last_started_at == (await runs[0].info()).started_at
