import pytest
from support.servers import mariadb_url, postgres_url  # noqa: F401


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def clock():
    from aioflow.testing import VirtualClock

    return VirtualClock()
