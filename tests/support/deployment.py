"""Several engines on one store, in the test's own process. Each has its name as the resource `place`."""

import uuid

import pytest
from support.waiting import until

from aioflow import Engine


class Deployment:
    def __init__(self, **shared):
        self.shared = shared
        self._running = []

    async def start(self, name, dags, resources=None, **settings):
        """It returns once the others can see the new engine."""
        engine = Engine(dags, resources={"place": name, **(resources or {})}, **{**self.shared, **settings})
        before = {each.id for each in await self._running[0].processes()} if self._running else set()
        self._running.append(await engine.__aenter__())

        async def is_listed():
            return {each.id for each in await engine.processes()} - before

        await until(is_listed)
        return engine

    async def worker(self, name, dags, **settings):
        return await self.start(name, dags, **{"lead": False, "work": True, **settings})

    async def stop(self, engine):
        self._running.remove(engine)
        await engine.__aexit__(None, None, None)

    async def aclose(self):
        while self._running:
            await self.stop(self._running[-1])


async def _deployment(**shared):
    deployment = Deployment(grace=0, **shared)
    try:
        yield deployment
    finally:
        await deployment.aclose()


@pytest.fixture
async def engines(home):
    async for deployment in _deployment(home=home):
        yield deployment


@pytest.fixture(params=["sqlite", "postgres"])
def each_store(request, tmp_path):
    """The settings of a store of each kind."""
    url = request.param == "postgres" and f"{request.getfixturevalue('postgres_url')}?schema=t{uuid.uuid4().hex}"
    return {"home": tmp_path / "home", **({"database": url} if url else {})}


@pytest.fixture
async def engines_on_each_store(each_store):
    async for deployment in _deployment(**each_store):
        yield deployment
