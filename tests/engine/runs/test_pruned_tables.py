"""Pruning leaves no row behind, in any table."""

import re
from datetime import timedelta

from support.insides import stored_rows

from aioflow import DAG, Asset, Engine, task
from aioflow.store.schema import BY_RUN, MIGRATIONS

SEEN = Asset("seen")


def test_every_table_that_is_keyed_by_run_goes_with_its_run():
    tables = re.findall(r"CREATE TABLE (\w+) \(([^;]*)", ";".join(MIGRATIONS))
    keyed = {name for name, columns in tables if re.search(r"\brun (BIGINT|\{id\})", columns)}
    keyed -= set(re.findall(r"DROP TABLE (\w+)", ";".join(MIGRATIONS)))
    # A queued run's alarm is dropped when it rings.
    assert keyed - {table.name for table in BY_RUN} == {"queued_alarms"}


async def test_an_asset_s_expired_values_are_deleted(home, clock):
    with DAG("d") as dag:

        @task(outlets=[SEEN])
        async def remember(asset_state_store):
            for key, retention in (("brief", timedelta(hours=1)), ("long", timedelta(days=9)), ("lasting", None)):
                await asset_state_store.set(key, True, retention=retention)

        remember()

    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger("d")
        await clock.advance(timedelta(days=2))
        for dry_run, left in ((True, ["brief", "lasting", "long"]), (False, ["lasting", "long"])):
            await engine.prune("30d", dry_run=dry_run)
            assert [key for (key,) in await stored_rows(engine, "SELECT key FROM kept_values ORDER BY 1")] == left
