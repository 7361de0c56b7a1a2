import asyncio
import os
import signal
import sqlite3
import subprocess
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, closing
from itertools import pairwise

import asyncpg
import psycopg
import pytest
import trustme
from support.dag_files import write
from support.insides import count, nobody_leads
from support.node import start_node
from support.proxy import Proxy
from support.servers import PASSWORD, Postgres, find_program
from support.waiting import until

from aioflow import DAG, Engine, NotAllowed, acting_as, task
from aioflow.exceptions import AirflowNotFoundException, HomeInUse, InvalidRequest, RunConflict, StoreError
from aioflow.sensors import SignalSensor
from aioflow.store.copy import copy_store
from aioflow.store.postgres import PostgresDatabase
from aioflow.store.sqlite import SqliteDatabase

with DAG("echo") as echo:

    @task
    async def say(ti, params):
        ti.log.info("said %s", params.get("word"))
        return params.get("word")

    say()

with DAG("waits") as waits:
    SignalSensor(task_id="go", name="go")


@pytest.fixture
def host(tmp_path, database):
    """Each engine has a home of its own, as on separate hosts."""

    def make(dags=(echo, waits), **settings):
        return Engine(dags, **{"home": tmp_path / uuid.uuid4().hex, "database": database, **settings})

    return make


@pytest.fixture
def proxy(database):
    with Proxy(database) as proxy:
        yield proxy


async def test_another_host_has_the_whole_api_and_the_logs(host, postgres_url):
    async with host() as leader, host(dags=(), lead=False) as client:
        run = await client.trigger("echo", conf={"word": "hello"})
        assert await run.wait() == "success"
        assert await run.xcom("say") == "hello"
        assert "said hello" in await run.log("say")
        assert leader.is_leader and not client.is_leader
    with psycopg.connect(postgres_url) as connection:
        assert connection.execute("SELECT to_regclass('public.runs')").fetchone() == (None,)


async def test_hosts_that_start_together_elect_one_leader(host):
    async with AsyncExitStack() as stack:
        engines = await asyncio.gather(*(stack.enter_async_context(host()) for _ in range(4)))
        runs = await asyncio.gather(*(engine.trigger("echo", run_id="same") for engine in engines))
        assert [await run.wait() for run in runs] == ["success"] * 4
        assert sum(engine.is_leader for engine in engines) == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_a_standby_need_not_wait_out_the_lease_of_a_leader_that_is_surely_gone(host, database, tmp_path, how):
    file = write(tmp_path / "none.py", "")
    with start_node(file, tmp_path / "node", database=database, lease=3600) as node:
        try:
            await until(lambda: "ready" in (tmp_path / "node" / "output").read_text())
            async with host() as standby:
                assert not standby.is_leader
                node.send_signal(how)
                await until(lambda: standby.is_leader)
        finally:
            node.kill()


async def test_a_leader_that_cannot_renew_stops_its_attempts_before_another_begins(host, proxy):
    story = []
    with DAG("long") as dag:

        @task
        async def work(ti):
            story.append(f"start {ti.try_number}")
            try:
                if ti.try_number == 1:
                    await asyncio.Event().wait()
            finally:
                story.append(f"end {ti.try_number}")

        work()
    async with host([dag], database=proxy.url, lease=3) as cut_off, host([dag], lease=3, grace=0) as standby:
        run = await standby.trigger("long")
        await until(lambda: story)
        proxy.passing.clear()
        assert await run.wait() == "success"
        assert story == ["start 1", "end 1", "start 2", "end 2"]
        assert standby.is_leader and not cut_off.is_leader
        proxy.passing.set()
        assert await (await cut_off.trigger("long")).info()


@pytest.mark.parametrize("own_role", [False, True])
async def test_a_leader_cut_off_in_mid_commit_does_not_block_its_successor(
    host, proxy, database, postgres_url, own_role
):
    if own_role:
        role = f"standby_{database.rpartition('=')[2]}"
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            connection.execute(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
        database = database.replace("//postgres:", f"//{role}:")
    async with host(database=proxy.url, lease=2) as cut_off, host(database=database, lease=2) as standby:
        await (await cut_off.trigger("echo")).wait()
        proxy.cut_at = b"half-sent"
        unanswered = asyncio.create_task(cut_off.trigger("echo", conf={"word": "half-sent"}))
        await until(lambda: standby.is_leader)
        assert await (await standby.trigger("echo")).wait() == "success"
        proxy.cut_at = None
        proxy.passing.set()
        unanswered.cancel()
        await asyncio.gather(unanswered, return_exceptions=True)


async def test_a_deposed_leader_that_does_not_know_it_yet_cannot_write(host, database, postgres_url):
    schema = database.rpartition("=")[2]
    async with host(lease=3600) as engine:
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            connection.execute(f"UPDATE {schema}.lease SET epoch = epoch + 1, holder = 'elsewhere 1 1'")
            connection.execute(f"UPDATE {schema}.fence SET epoch = epoch + 1")
            trigger = asyncio.create_task(engine.trigger("echo"))
            await until(lambda: not engine.is_leader)
            assert connection.execute(f"SELECT count(*) FROM {schema}.runs").fetchone() == (0,)
            trigger.cancel()
            await asyncio.gather(trigger, return_exceptions=True)


@pytest.mark.parametrize("how", ["close", "hang"])
async def test_a_commit_whose_reply_is_lost_counts_once(host, proxy, how):
    async with host(database=proxy.url, lease=3) as engine:
        proxy.lose_reply = how
        run = await engine.trigger("echo")
        assert await run.wait() == "success"
        assert proxy.lost == 1
        assert [each.try_number for each in await run.tasks()] == [1]


async def test_each_step_of_a_chain_is_one_round_trip(host, proxy):
    with DAG("chain") as dag:
        steps = [say.override(task_id=f"t{number}")() for number in range(200)]
        for before, after in pairwise(steps):
            before >> after
    async with host([dag], database=proxy.url, lease=3600) as engine:
        before = proxy.requests
        await (await engine.trigger("chain")).wait()
        assert proxy.requests - before < 300


async def test_text_that_postgres_would_refuse_stops_no_commit(host):
    odd = "nul \0 lone \ud800 ?"
    long = os.urandom(4000).hex()
    with DAG("odd", doc_md=odd, description=odd, tags=[odd]) as dag:

        @task
        async def fail(ti):
            ti.xcom_push(odd, odd)
            ti.log.info(odd)
            raise ValueError(odd)

        fail()
    async with host([dag]) as engine:
        run = await engine.trigger("odd", conf={odd: odd})
        assert await run.wait() == "failed"
        assert await run.xcom("fail", odd) == odd
        for text in odd, long:
            for call in (
                lambda text: engine.set_variable(text, "v"),
                lambda text: engine.set_variable("k", text, text),
                lambda text: engine.set_connection(text, "http://localhost"),
                lambda text: engine.set_pool(text, 1),
                lambda text: engine.set_pool("p", 2**70, text),
                lambda text: engine.set_pool("p", 1, text),
                lambda text: engine.delete_variable(text),
                lambda text: engine.delete_connection(text),
                lambda text: engine.delete_pool(text),
                lambda text: engine.send(text),
                lambda text: engine.update_asset(text),
                lambda text: engine.trigger("odd", run_id=text),
                lambda text: engine.get_run("odd", text),
                lambda text: engine.pause(text),
            ):
                async with asyncio.timeout(30):
                    [result] = await asyncio.gather(call(text), return_exceptions=True)
                assert not isinstance(result, StoreError), call.__code__.co_firstlineno


@asynccontextmanager
async def connected(driver, url):
    if driver == "psycopg":
        async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
            yield connection
    else:
        async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
            yield connection


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
@pytest.mark.parametrize("leads", [True, False])
async def test_a_trigger_and_a_signal_commit_with_the_caller_s_transaction(host, postgres_url, driver, leads):
    async with host() as leader, host() as follower, connected(driver, postgres_url) as connection:
        engine = leader if leads else follower
        waiting = await engine.trigger("waits")
        with pytest.raises(ZeroDivisionError):
            async with connection.transaction():
                await engine.within(connection).trigger("echo", conf={"word": "no"}, run_id="order")
                await engine.within(connection).send("go", "no")
                raise ZeroDivisionError
        async with connection.transaction():
            await engine.within(connection).trigger("echo", conf={"word": "100% yes"}, run_id="order")
            unnamed = await engine.within(connection).trigger("echo")
            await engine.within(connection).send("go", "yes")
            with pytest.raises(AirflowNotFoundException):
                await engine.get_run("echo", "order")
        run = await engine.get_run("echo", "order")
        assert [await each.wait() for each in (run, waiting, await engine.get_run("echo", unnamed))] == ["success"] * 3
        assert [await run.xcom("say"), await waiting.xcom("go")] == ["100% yes", "yes"]
        with pytest.raises(RunConflict):
            await engine.within(connection).trigger("echo", run_id="order")
        with pytest.raises(AirflowNotFoundException):
            await engine.within(connection).trigger("absent")


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_transaction_in_another_database_is_refused(host, database, postgres_url, driver, tmp_path):
    name = f"other_{uuid.uuid4().hex}"
    async with connected("asyncpg", postgres_url) as admin:
        await admin.execute(f"CREATE DATABASE {name}")
    elsewhere = f"{postgres_url.rpartition('/')[0]}/{name}"
    # With a store of the same schema there, the request would be taken, and go to the wrong engine.
    other = Engine([], home=tmp_path / "other", database=f"{elsewhere}?{database.partition('?')[2]}")
    async with host() as engine, other, connected(driver, elsewhere) as connection, connection.transaction():
        with pytest.raises(InvalidRequest, match="another database"):
            await engine.within(connection).send("go")
        await other.within(connection).send("go")


async def test_a_committed_trigger_outlasts_a_read_that_fails(host, database, postgres_url):
    runs = f"{database.rpartition('=')[2]}.runs"
    end_reader = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE relation = $1::text::regclass AND NOT granted"
    async with host() as engine, connected("asyncpg", postgres_url) as own, connected("asyncpg", postgres_url) as admin:
        async with admin.transaction():
            async with own.transaction():
                await engine.within(own).trigger("echo", run_id="order")
                await admin.execute(f"LOCK {runs}")
            await until(lambda: admin.fetchval(end_reader, runs))
        assert await (await engine.get_run("echo", "order")).wait() == "success"


async def test_a_change_in_a_caller_s_transaction_is_authorised_at_once_and_audited_once_it_commits(host, postgres_url):
    async with host() as engine, connected("asyncpg", postgres_url) as connection:
        async with connection.transaction():
            with acting_as("guest", "viewer"), pytest.raises(NotAllowed):
                await engine.within(connection).send("go")
            with acting_as("shop", "operator"):
                await engine.within(connection).trigger("echo", run_id="order")
            assert (await engine.audit()).total == 0
        await engine.get_run("echo", "order")
        assert [(entry.actor, entry.run_id) for entry in (await engine.audit()).items] == [("shop", "order")]


async def test_a_committed_trigger_that_is_dropped_is_logged(host, postgres_url, caplog):
    async with host() as engine, connected("asyncpg", postgres_url) as connection:
        async with connection.transaction():
            await engine.within(connection).trigger("echo", conf={"word": "late"}, run_id="order")
            await engine.trigger("echo", conf={"word": "early"}, run_id="order")
        await until(lambda: "was dropped" in caplog.text)
        assert "already has a run 'order'" in caplog.text


async def test_a_client_finds_its_committed_trigger_while_no_engine_runs(host, postgres_url):
    async with host():
        pass
    async with host((), lead=False) as client, connected("asyncpg", postgres_url) as connection:
        async with connection.transaction():
            await client.within(connection).trigger("echo", conf={"word": "hi"}, run_id="order")
            await nobody_leads(client)
        run = await asyncio.wait_for(client.get_run("echo", "order"), 30)
        assert (await run.info()).conf == {"word": "hi"}
    async with host() as engine:
        assert await (await engine.get_run("echo", "order")).wait() == "success"


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_connection_with_no_open_transaction_is_refused(host, postgres_url, driver):
    async with host() as engine, connected(driver, postgres_url) as connection:
        for call in engine.within(connection).trigger("echo"), engine.within(connection).send("go"):
            with pytest.raises(InvalidRequest, match="no open transaction"):
                await call
        if driver == "psycopg":
            await connection.set_autocommit(False)
            await engine.within(connection).trigger("echo", run_id="order")
            await connection.commit()
            assert await (await engine.get_run("echo", "order")).wait() == "success"


async def test_the_last_signal_of_a_transaction_is_the_one_kept(host, postgres_url):
    async def emptied():
        return not await count(engine, "inbox")

    async with host() as engine, connected("asyncpg", postgres_url) as connection:
        for _ in range(10):
            async with connection.transaction():
                for number in range(6):
                    await engine.within(connection).send("go", number)
            await until(emptied)
            run = await engine.trigger("waits")
            assert [await run.wait(), await run.xcom("go")] == ["success", 5]


async def test_what_cannot_share_a_transaction_is_refused(host, postgres_url, tmp_path):
    async with host() as engine, asyncpg.create_pool(postgres_url, min_size=1) as pool:
        with closing(psycopg.connect(postgres_url)) as blocking:
            for wrong in pool, blocking, None:
                with pytest.raises(InvalidRequest, match="Give an asyncpg or an async psycopg connection"):
                    engine.within(wrong)
        async with host(database=None) as on_sqlite, pool.acquire() as connection:
            with pytest.raises(InvalidRequest, match="Only a store on PostgreSQL"):
                on_sqlite.within(connection)


async def copy(home, database):
    source, target = await SqliteDatabase.open(home / "aioflow.db"), await PostgresDatabase(database, 15).open()
    try:
        return await copy_store(source, target)
    finally:
        await source.aclose()
        await target.aclose()


async def test_a_copy_is_whole_and_its_runs_go_on(tmp_path, database, postgres_url):
    home = tmp_path / "home"
    async with Engine([echo, waits], home=home) as engine:
        await engine.set_variable("api_token", "tok-55d1e0")
        await engine.trigger("waits", run_id="parked")
        for number in range(30):
            await (await engine.trigger("echo", conf={"word": number}, run_id=f"r{number}")).wait()
        with pytest.raises(HomeInUse):
            await copy(home, database)
    counts = await copy(home, database)
    with closing(sqlite3.connect(home / "aioflow.db")) as old, psycopg.connect(postgres_url) as new:
        for (table,) in old.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"):
            rows = old.execute(f"SELECT * FROM {table}").fetchall()
            assert sorted(new.execute(f"SELECT * FROM {database.rpartition('=')[2]}.{table}")) == sorted(rows)
            assert counts[table] == len(rows)
    with pytest.raises(InvalidRequest, match="already holds data"):
        await copy(home, database)
    async with Engine([echo, waits], home=home, database=database) as engine:
        assert "said 29" in await (await engine.get_run("echo", "r29")).log("say")
        assert [each.value for each in await engine.variables()] == ["tok-55d1e0"]
        await engine.send("go")
        assert await (await engine.get_run("waits", "parked")).wait() == "success"


async def test_hosts_with_different_keys_are_told_so(host, monkeypatch):
    async with host() as leader:
        async with host() as other:
            with pytest.raises(StoreError, match="AIOFLOW_SECRET_KEY"):
                await other.set_variable("a", "1")
        await leader.set_variable("a", "1")
        with pytest.raises(StoreError, match="AIOFLOW_SECRET_KEY"):
            await host().__aenter__()


async def test_hosts_with_one_key_share_secrets(host, monkeypatch):
    monkeypatch.setenv("AIOFLOW_SECRET_KEY", "one key for all hosts")
    async with host() as leader, host() as other:
        await other.set_variable("a", "1")
        assert [each.value for each in await leader.variables()] == ["1"]


async def test_a_bad_address_or_database_says_why_and_shows_no_password(host, postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {(latin := f'd{time.time_ns()}')} ENCODING 'LATIN1' TEMPLATE template0")
    for url, kind, words in [
        (postgres_url.replace(PASSWORD, "wrong-4c1e"), StoreError, "password authentication failed"),
        (postgres_url.replace(PASSWORD, "wrong-4c1e/x"), InvalidRequest, "percent-encoded"),
        (f"{postgres_url}_absent", StoreError, "does not exist"),
        (f"{postgres_url}?schema=No;good", InvalidRequest, "lower-case"),
        (f"{postgres_url}?sslmode=require", StoreError, "SSL"),
        (f"{postgres_url.rpartition('/')[0]}/{latin}", StoreError, "UTF8"),
    ]:
        with pytest.raises(kind, match=words) as caught:
            await host(database=url).__aenter__()
        assert "wrong-4c1e" not in str(caught.value) and PASSWORD not in str(caught.value)


async def test_a_plain_role_over_tls_and_a_restored_dump(host, tmp_path):
    authority, ca = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    with Postgres() as server, psycopg.connect(server.url, autocommit=True) as admin:
        key = server.data / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key)
        key.chmod(0o600)
        os.chown(key, server.data.stat().st_uid, -1)
        for statement in (
            *(f"ALTER SYSTEM SET {name} = 'server.pem'" for name in ("ssl_cert_file", "ssl_key_file")),
            "ALTER SYSTEM SET ssl = on",
            f"CREATE ROLE flows LOGIN PASSWORD '{PASSWORD}'",
            "CREATE SCHEMA aioflow AUTHORIZATION flows",
            "CREATE DATABASE restored OWNER flows",
        ):
            admin.execute(statement)
        server.stop()
        server.start()
        url = f"{server.url.replace('//postgres:', '//flows:')}?sslmode=verify-full&sslrootcert={ca}"
        restored = url.replace("/postgres?", "/restored?")
        async with host(database=url) as engine:
            await engine.trigger("waits", run_id="parked")
        dump = subprocess.check_output([find_program("pg_dump", "postgresql"), "-Fc", "--schema=aioflow", url])
        subprocess.run([find_program("pg_restore", "postgresql"), "--no-owner", "-d", restored], input=dump, check=True)
        async with host(database=restored) as engine:
            await engine.send("go")
            assert await (await engine.get_run("waits", "parked")).wait() == "success"


async def test_work_grows_with_the_job_though_the_tables_were_empty_when_first_used(host, database, postgres_url):
    with DAG("own") as dag:
        SignalSensor(task_id="go", name="{{ run_id }}")
    schema = database.rpartition("=")[2]
    count = f"SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables WHERE schemaname = '{schema}'"
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        async with host([dag], database=f"{database}&application_name={schema}") as engine:
            for names in [f"a{n}" for n in range(20)], [f"b{n}" for n in range(1000)]:
                runs = await asyncio.gather(*(engine.trigger("own", run_id=name) for name in names))
                await asyncio.gather(*map(engine.send, names))
                await asyncio.gather(*(run.wait() for run in runs))
        # A connection reports what it has read when it ends.
        left = f"SELECT 1 FROM pg_stat_activity WHERE application_name = '{schema}'"
        await until(lambda: not admin.execute(left).fetchall())
        # The planner cannot tell two indexes apart for the first few hundred runs. A quadratic cost is millions.
        assert 0 < admin.execute(count).fetchone()[0] < 400_000
