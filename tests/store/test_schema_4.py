"""What schema 3 kept in ids and side tables moves into columns and indexes."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from aioflow.store import schema
from aioflow.store.labels import index_keys, label_keys

DATE = "2030-01-01T05:00:00.250000+00:00"
SCHEDULES = {
    f"scheduled__{DATE}__7__for__c": "7__for__c",
    f"subdag__scheduled__{DATE}___a": "_a",
    f"triggered__{DATE}__for__for__1": "for__1",
    "subdag__triggered__00ff12ab34cd56ef_2__for__face": "face",
    f"scheduled__{DATE}": "",
    "triggered__00ff12ab34cd56ef": "",
}


@pytest.fixture(params=["sqlite", "postgres"])
def connection(request):
    """Nothing is committed."""
    if request.param == "sqlite":
        opened = sqlite3.connect(":memory:")
    else:
        opened = psycopg.connect(request.getfixturevalue("postgres_url"))
        opened.execute("CREATE SCHEMA upgraded; SET search_path = upgraded")
    with closing(opened):
        yield opened


def test_runs_keep_their_schedules_lanes_and_labels(connection):
    def statements(version):
        words = {"id": "BIGINT PRIMARY KEY", "serial": "BIGINT PRIMARY KEY", "clustered": "", "binary": "TEXT"}
        return schema.pending_statements(version, "", **words)

    for statement in statements(0)[: -len(statements(3))]:
        connection.execute(statement)
    labels = [dict.fromkeys("abcdef"[: key + 1], "x") for key in range(len(SCHEDULES))]
    for key, run_id in enumerate(SCHEDULES):
        connection.execute(
            f"INSERT INTO runs VALUES ({key}, 'd', '{run_id}', '', 0, 0, '', 0, 0, 'queued', 0, 0, 1, '', '')"
        )
        for label in label_keys(labels[key]):
            connection.execute(f"INSERT INTO run_labels VALUES ({key}, '{label}', 'd', 0)")
    connection.execute("INSERT INTO limited_runs VALUES (1, 'tenant=ab')")
    for statement in statements(3):
        connection.execute(statement)
    assert dict(connection.execute("SELECT run_id, schedule FROM runs").fetchall()) == SCHEDULES
    assert connection.execute("SELECT key, lane FROM runs WHERE lane > ''").fetchall() == [(1, "tenant=ab")]
    indexed = sorted(connection.execute("SELECT run, label FROM run_labels").fetchall())
    assert indexed == sorted((key, label) for key, own in enumerate(labels) for label in index_keys(own))
