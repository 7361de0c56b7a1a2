import uuid

import pytest


@pytest.fixture
def database(postgres_url):
    return f"{postgres_url}?schema=t{uuid.uuid4().hex}"
