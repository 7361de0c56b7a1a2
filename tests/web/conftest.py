import pytest
from support.sample_dags import sample_dags
from support.serving import api_client

from aioflow import Engine


@pytest.fixture
async def engine(home):
    async with Engine(sample_dags(), home=home) as engine:
        yield engine


@pytest.fixture
async def api(engine):
    async with api_client(engine) as client:
        yield client


@pytest.fixture
def finished(engine):
    async def finished(run_id, **conf):
        run = await engine.trigger("orders", conf, run_id)
        await run.wait()
        return run

    return finished


@pytest.fixture
def parked(engine):
    async def parked(run_id):
        async with engine.events("approval", state="up_for_reschedule") as events:
            run = await engine.trigger("approval", run_id=run_id)
            await anext(events)
        return run

    return parked
