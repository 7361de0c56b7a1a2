"""Tokens, roles and the audit trail, from the library and the command line."""

import asyncio
import getpass
from datetime import timedelta

import pytest
from support.embedding import single
from support.insides import add_index, around_commits

from aioflow import Client, Engine, InvalidRequest, NotAllowed, UnstorableValue, acting_as


async def actions(engine, *search, **filters):
    return [entry.action for entry in reversed((await engine.audit(*search, **filters)).items)]


async def test_the_leader_refuses_what_a_role_does_not_allow_from_any_process(engine, home):
    async with Engine(home=home, lead=False) as client:
        for each in (engine, client):
            with acting_as("guest", "viewer"):
                assert await each.explain("orders")
                with pytest.raises(NotAllowed, match="needs the role operator, and 'guest' has the role viewer"):
                    await each.trigger("orders")
            with acting_as("ops", "operator"):
                for change in (each.set_variable("a", "b"), each.create_token("mine", "admin"), each.prune("1s")):
                    with pytest.raises(NotAllowed, match="admin"):
                        await change
    assert (await engine.runs()).total == len(await engine.tokens()) == 0
    assert await actions(engine) == ["refused"] * 8
    entry = (await engine.audit(actor="guest")).items[0]
    assert (entry.dag_id, entry.details) == ("orders", {"attempt": "trigger"})


async def test_only_changes_by_someone_are_recorded(engine, home):
    await engine.trigger("orders", run_id="by-the-program")

    def by_a_client():
        with Client(home) as client, acting_as("ops", "operator"):
            run = client.trigger("orders")
            run.wait()
            run.clear(dry_run=True)
            with pytest.raises(InvalidRequest):
                run.mark(None, "nonsense")
            return run.run_id

    run_id = await asyncio.to_thread(by_a_client)
    [entry] = (await engine.audit()).items
    assert (entry.actor, entry.via, entry.action, entry.run_id) == ("ops", "library", "trigger", run_id)


@pytest.mark.sqlite
async def test_neither_a_token_nor_a_value_reaches_the_store_s_files(home):
    async with Engine([single()], home=home) as engine:
        token = await engine.create_token("deploys")
        with acting_as("ops"):
            await engine.set_variable("colour", "value-of-a-variable")
            await engine.set_connection("db", "postgres://u:a-long-password@host/name")
            run = await engine.trigger("one", {"card": "value-in-a-conf"}, run_after=timedelta(days=1))
            await engine.send("go", "value-in-a-payload")
            await run.cancel("It used a-long-password.")
        entries = (await engine.audit()).items
        assert len(entries) == 6 and "value-" not in str(entries)
        assert entries[0].details == {"reason": "It used ***."}
        assert await actions(engine, "value-") == await actions(engine, "a-long-password") == []
    stored = b"".join(file.read_bytes() for file in home.glob("aioflow.db*") if file.is_file())
    assert b"deploys" in stored and token.encode() not in stored and b"a-long-password" not in stored


@pytest.mark.parametrize("leads", [True, False])
async def test_an_entry_lands_with_its_change_or_not_at_all(home, leads, monkeypatch):
    async with Engine(home=home) as leader, Engine(home=home, lead=False) as client:
        engine = leader if leads else client
        await add_index(leader, "CREATE UNIQUE INDEX one_of_each_size ON pools (slots)")
        commits = []

        async def noting(commit, steps):
            commits.append({step.table.name for step in steps if hasattr(step, "table")})
            await commit()

        around_commits(monkeypatch, leader, noting)
        with acting_as("ops"):
            await engine.set_pool("good", 1)
            assert [tables >= {"pools", "audit"} for tables in commits if tables & {"pools", "audit"}] == [True]
            with pytest.raises(UnstorableValue):
                await engine.set_pool("bad", 1)
        assert [entry.details for entry in (await engine.audit()).items] == [{"pools": ["good=1"]}]


async def test_the_trail_is_searched_paged_and_pruned_and_survives_a_restart(home, clock):
    async with Engine([single()], home=home, clock=clock) as engine:
        with acting_as("Zoë"):
            await engine.pause("one")
    await clock.advance(timedelta(days=10))
    async with Engine([single()], home=home, clock=clock) as engine:
        with acting_as("ops"):
            await engine.unpause("one")
            await engine.trigger_many("one", [{}] * 25)
            await engine.send("100%")
        page = await engine.audit(limit=2, offset=1)
        assert (page.total, [entry.id for entry in page.items]) == (4, [3, 2])
        assert page.items[0].details["run_ids"][20:] == ["and 5 more"]
        assert await actions(engine, "ZOË") == await actions(engine, actor="Zoë") == ["pause"]
        assert await actions(engine, "%") == await actions(engine, action="send") == ["send"]
        assert await actions(engine, dag_id="one", since=page.items[0].at) == ["unpause", "trigger_many"]
        await engine.prune("5d", dry_run=True)
        assert (await engine.audit()).total == 4
        with acting_as("ops"):
            await engine.prune("5d")
        assert await actions(engine) == ["unpause", "trigger_many", "send", "prune"]


async def test_a_name_has_one_token_and_bad_ones_are_refused(engine):
    made = await asyncio.gather(*(engine.create_token("same") for _ in range(3)), return_exceptions=True)
    assert [type(each) for each in made] == [str, InvalidRequest, InvalidRequest]
    for arguments, cause in (
        ({"name": "access token"}, "name"),
        ({"name": ".."}, "name"),
        ({"name": "a", "role": "root"}, "viewer, operator, admin"),
        ({"name": "a", "expires_in": 30}, "unit"),
    ):
        with pytest.raises(InvalidRequest, match=cause):
            await engine.create_token(**arguments)
    assert [await engine.revoke_token("same") for _ in range(2)] == [True, False]


async def test_the_command_line_manages_tokens_and_is_audited(engine, cli):
    assert (await cli("tokens", "create", "deploys", "--role", "operator")).startswith("aioflow_")
    [token] = (await cli("tokens", "list", "--json"))["tokens"]
    assert (token["name"], token["role"], token["created_by"]) == ("deploys", "operator", getpass.getuser())
    assert "deploys" in await cli("tokens", "list")
    await cli("tokens", "revoke", "deploys")
    assert "tokens list" in await cli("tokens", "revoke", "deploys", status=2)
    await cli("pause", "orders")
    [entry] = (await cli("audit", "--dag", "orders", "--json"))["entries"]
    assert (entry["actor"], entry["via"], entry["action"]) == (getpass.getuser(), "cli", "pause")
    assert "name=deploys role=operator" in await cli("audit", "create", "deploys")
