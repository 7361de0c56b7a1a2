import uuid

import pytest
from support.insides import set_limits

import aioflow.airflow  # noqa: F401 (it registers its part in loading)

pytest_plugins = [
    "support.servers",
    "support.deployment",
    "support.http_server",
    "support.fixtures.browser",
    "support.fixtures.databases",
    "support.fixtures.front_ends",
    "support.fixtures.pace",
    "support.fixtures.providers",
    "support.fixtures.systems",
]


@pytest.fixture(scope="session")
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.config.getoption("loop") == "uvloop"}


def pytest_addoption(parser):
    parser.addoption(
        "--loop", choices=["asyncio", "uvloop"], default="asyncio", help="the loop that async tests run on"
    )
    parser.addoption(
        "--store", choices=["sqlite", "postgres", "pgbouncer"], default="sqlite", help="where engines keep their state"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("store") != "sqlite":
        items[:] = [item for item in items if "home" in item.fixturenames and not item.get_closest_marker("sqlite")]


@pytest.fixture
def home(tmp_path, request, monkeypatch):
    if (store := request.config.getoption("store")) != "sqlite":
        monkeypatch.setenv("AIOFLOW_DATABASE", f"{request.getfixturevalue(f'{store}_url')}?schema=t{uuid.uuid4().hex}")
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def patient_virtual_time(monkeypatch):
    """On a loaded machine, a short task can outlast the real seconds for which a virtual clock waits by default."""
    set_limits(monkeypatch, busy_limit=20)


@pytest.fixture
def clock():
    from aioflow.testing import VirtualClock

    return VirtualClock()
