import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime
from decimal import Decimal

import numpy
import pandas
import pendulum
import psycopg2.extras
import pymssql
import pymysql
import pytest
import sqlalchemy
import trustme
from support.servers import PASSWORD, MariaDB, free_port
from support.tasks import in_task, run_dag
from support.tds import TdsServer
from support.waiting import until

from aioflow import DAG, task
from aioflow.airflow.dag import DAG as AirflowDAG
from aioflow.airflow.dag import SdkDAG
from aioflow.connections import Connection, sql
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.databases import MsSqlHook, MySqlHook, PostgresHook, SqliteHook
from aioflow.hooks.sql import DbApiHook, fetch_all_handler
from aioflow.model.support.importing import load
from aioflow.secrets import masking as secrets
from aioflow.sensors import SqlSensor

servers_only = pytest.mark.parametrize("db", ["postgres", "mariadb"], indirect=True)
postgres_only = pytest.mark.parametrize("db", ["postgres"], indirect=True)


def slow_query(db, tag):
    return f"SELECT {'pg_sleep' if db.conn_type == 'postgres' else 'sleep'}(600) AS {tag}"


async def on_server(db, tag):
    """The server's ids of the sessions that are running the slow query."""
    postgres = "SELECT pid FROM pg_stat_activity WHERE state = 'active' AND query LIKE %s"
    mysql = "SELECT id FROM information_schema.processlist WHERE info LIKE %s"
    return await sql.fetch(db.connection, postgres if db.conn_type == "postgres" else mysql, [f"%(600) AS {tag}"])


async def gone(db, tag):
    return not await on_server(db, tag)


def test_a_script_runs_and_parameters_stay_values(db, table):
    db.run(f"CREATE TABLE {table} (n INT, s TEXT);\nINSERT INTO {table} VALUES (1, '5%; off');\n-- the end\n")
    awkward = "it's \\ '); DROP TABLE x; -- 🙂"
    db.run(f"INSERT INTO {table} VALUES ({db.placeholder}, {db.placeholder})", parameters=[2, awkward])
    assert db.get_records(f"SELECT * FROM {table} ORDER BY n") == [(1, "5%; off"), (2, awkward)]
    named = ":n" if db.placeholder == "?" else "%(n)s"
    assert db.get_first(f"SELECT s FROM {table} WHERE n = {named}", {"n": 2}) == (awkward,)
    assert db.get_first(f"SELECT s FROM {table} WHERE n = 9") is None
    assert db.last_description[0][0] == "s"


def test_run_returns_one_result_or_a_list_as_in_airflow(db):
    script, both = "SELECT 1; SELECT 2; -- done", [[(1,)], [(2,)]]
    assert db.run(script, handler=fetch_all_handler, split_statements=True) == [(2,)]
    assert db.run(script, handler=fetch_all_handler, split_statements=True, return_last=False) == both
    assert db.run(["SELECT 1", "SELECT 2"], handler=fetch_all_handler) == both
    assert db.run("SELECT 1") is None
    with pytest.raises(InvalidRequest, match="empty"):
        db.run(" ")


@pytest.mark.parametrize("join", [list, "; ".join])
def test_a_later_failure_undoes_earlier_statements(db, table, join):
    db.run(f"CREATE TABLE {table} (n INT)")
    statements = [f"INSERT INTO {table} VALUES (1)", "INSERT INTO no_such_table VALUES (1)"]
    with pytest.raises(Exception, match="no_such_table"):
        db.run(join(statements))
    assert db.get_records(f"SELECT n FROM {table}") == []
    with pytest.raises(Exception, match="no_such_table"):
        db.run(statements, autocommit=True)
    assert db.get_records(f"SELECT n FROM {table}") == [(1,)]


def test_insert_rows_quotes_names_takes_dataframe_values_and_replaces(db, table):
    name, columns = f'{table} "`]%s; x', ["Order", "unit price", "at"]
    key, price, at = map(db.driver.quote, columns)
    db.run(f"CREATE TABLE {db.driver.quote(name)} ({key} INT PRIMARY KEY, {price} DECIMAL(9, 2), {at} TIMESTAMP)")
    when = pendulum.naive(2024, 3, 1, 12)
    db.insert_rows(name, ((numpy.int64(n), Decimal("1.5"), when) for n in range(25)), columns, commit_every=10)
    db.insert_rows(name, [(0, 2.5, when), (25, 1, when)], replace=True)
    count, total, latest = db.get_first(f"SELECT COUNT(*), SUM({price}), MAX({at}) FROM {db.driver.quote(name)}")
    assert (count, total, str(latest)) == (26, 39.5, "2024-03-01 12:00:00")
    with pytest.raises(InvalidRequest, match="A row is a dict"):
        db.insert_rows(name, [{"Order": 1}])


@pytest.mark.filterwarnings("ignore:pandas only supports")
def test_frames_and_sqlalchemy(db):
    query = f"SELECT 1 AS n UNION ALL SELECT {db.placeholder}"
    assert db.get_pandas_df(query, [2])["n"].tolist() == [1, 2]
    for kind in ("pandas", "polars"):
        assert [len(frame) for frame in db.get_df_by_chunks(query, [2], chunksize=1, df_type=kind)] == [1, 1]
    assert db.get_df(query, [2], df_type="polars")["n"].to_list() == [1, 2]
    assert db.get_df("SELECT 1 AS n WHERE 1 = 0", df_type="polars").columns == ["n"]
    uri = db.get_uri().replace("postgresql:", "postgresql+psycopg2:")
    for engine in (db.get_sqlalchemy_engine(), sqlalchemy.create_engine(uri)):
        with engine.connect() as conn:
            assert conn.scalar(sqlalchemy.text("SELECT 4")) == 4
        engine.dispose()


@postgres_only
def test_postgres_tells_a_tables_key_and_the_statement_that_inserts(db, table):
    db.run(f"CREATE TABLE {table}_keyed (a INT, b INT, c INT, PRIMARY KEY (b, a))")
    assert db.get_table_primary_key(f"{table}_keyed") == ["b", "a"]
    assert db.get_table_primary_key(f"{table}_absent") is None
    for row, replace in (((1, 2, 3), False), ((1, 2, 4), True)):
        db.run(db._generate_insert_sql(f"{table}_keyed", row, ["a", "b", "c"], replace), parameters=row)
    assert db.get_records(f"SELECT * FROM {table}_keyed") == [(1, 2, 4)]


@postgres_only
def test_postgres_gives_a_psycopg2_connection_and_copies_files(db, table, tmp_path):
    with closing(db.get_conn()) as conn, conn, conn.cursor() as cursor:
        cursor.execute(f"CREATE TABLE {table} (n INT, s TEXT)")
        psycopg2.extras.execute_values(cursor, f"INSERT INTO {table} VALUES %s", [(1, "é")])
    file = tmp_path / "rows"
    file.write_bytes(b"\xef\xbb\xbf2,two\r\n" + b"3,three\r\n")
    db.copy_expert(f"COPY {table} FROM STDIN CSV", file)
    db.copy_expert(f"COPY (SELECT * FROM {table} WHERE n = 1) TO STDOUT", file)
    assert file.read_text() == "1\té\n"
    db.bulk_load(table.upper(), file)
    assert db.get_first(f"SELECT SUM(n) FROM {table}") == (7,)
    with pytest.raises(Exception, match="No such file"):
        db.bulk_load(table, tmp_path / "absent")
    db.copy_expert(f"COPY (SELECT * FROM {table} WHERE false) TO STDOUT", file)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("rows", "")]


@postgres_only
def test_a_copy_that_does_not_use_the_file_leaves_it_alone(db, table, tmp_path):
    db.run(f"CREATE TABLE {table} (n INT)")
    file = tmp_path / "rows"
    file.write_text("1\n")
    db.copy_expert(f"COPY {table} FROM '/dev/null'", file)
    assert file.read_text() == "1\n"


@postgres_only
def test_times_and_gaps_from_other_libraries_keep_their_meaning(db):
    repeated_hour = datetime(2024, 10, 27, 1, 30, tzinfo=UTC)
    values = [pendulum.instance(repeated_hour).in_timezone("Europe/Berlin"), numpy.datetime64("2024-03-01", "ns")]
    assert db.get_first("SELECT %s, %s, %s", [*values, pandas.NA]) == (repeated_hour, datetime(2024, 3, 1), None)


def test_a_name_may_leave_out_its_schema():
    assert MsSqlHook.driver.quote('sales.."a.b]"') == "[sales]..[a.b]]]"


def test_mysql_loads_local_files_only_when_allowed(mariadb_url, table, tmp_path):
    connection = Connection("db", uri=mariadb_url)
    hook = MySqlHook(connection=connection, local_infile=True)
    hook.run(f"CREATE TABLE {table} (n INT, s TEXT)")
    (tmp_path / "it's").write_text("1\tone\n")
    with pytest.raises(InvalidRequest, match="local_infile"):
        MySqlHook(connection=connection).bulk_load(table, tmp_path / "it's")
    hook.bulk_load(table, tmp_path / "it's")
    assert hook.get_records(f"SELECT * FROM {table}") == [(1, "one")]


def test_an_error_that_quotes_part_of_a_statement_shows_no_part_of_a_secret(db):
    secret = "Aq1x'; Bq2x " + "Cq3x" * 30
    secrets.register(secret)
    with pytest.raises(Exception, match=r"\*\*\*") as refused:
        db.run(f"SELECT '{secret}'")
    assert "q2x" not in str(refused.value) and "q3x" not in str(refused.value)


def test_a_users_hook_needs_only_get_conn(postgres_url):
    class Warehouse(DbApiHook):
        def get_conn(self):
            return psycopg2.connect(postgres_url, application_name="mine")

    assert Warehouse(connection=Connection("w")).get_first("SHOW application_name") == ("mine",)


@servers_only
async def test_a_dead_server_is_an_outage_and_a_wrong_password_is_not(db):
    dead = db.connection
    dead.port = free_port()
    with pytest.raises(sql.DatabaseUnreachable, match="'db'"):
        await sql.fetch(dead, "SELECT 1")
    wrong = db.connection
    wrong.password = "not-" + PASSWORD
    with pytest.raises(Exception, match=r"denied|authentication failed") as refused:
        await sql.fetch(wrong, "SELECT 1")
    assert not isinstance(refused.value, sql.DatabaseUnreachable)


@in_task
async def test_polling_sees_new_rows(home, db, table):
    await db.run(f"CREATE TABLE {table} (n INT)")
    for count in range(3):
        assert len(await sql.fetch(db.connection, f"SELECT n FROM {table}", limit=5)) == count
        await db.insert_rows(table, [(count,)])


@servers_only
@in_task
async def test_polls_share_few_connections_and_outlive_their_loss(home, db):
    postgres = db.conn_type == "postgres"
    whoami = "SELECT pg_backend_pid()" if postgres else "SELECT CONNECTION_ID()"
    ids = {rows[0][0] for rows in await asyncio.gather(*(sql.fetch(db.connection, whoami) for _ in range(40)))}
    assert len(ids) <= sql.POLL_POOL_SIZE
    for each in ids:
        await db.run("SELECT pg_terminate_backend(%s, 60000)" if postgres else "KILL %s", parameters=[each])
    assert (await sql.fetch(db.connection, whoami))[0][0] not in ids


@postgres_only
@in_task
async def test_a_reused_connection_keeps_nothing_and_follows_a_changed_login(home, db, table, monkeypatch):
    await db.run(f"CREATE ROLE {table} LOGIN PASSWORD 'another-pw'")
    [before] = await db.get_first("SET search_path = leaked; CREATE TEMP TABLE kept (); SELECT pg_backend_pid()")
    after = await db.get_first("SELECT pg_backend_pid(), current_setting('search_path'), to_regclass('kept')")
    assert after == (before, '"$user", public', None)
    monkeypatch.setenv(
        "AIOFLOW_CONN_DB", json.dumps({**db.connection.to_dict(), "login": table, "password": "another-pw"})
    )
    assert await db.get_first("SELECT current_user") == (table,)


@servers_only
@in_task
async def test_cancelling_stops_the_query_on_the_server_and_commits_nothing(home, db, table):
    await db.run(f"CREATE TABLE {table} (n INT)")
    insert = f"INSERT INTO {table} VALUES (1)"
    work = asyncio.create_task(db.run([insert, slow_query(db, table), insert]))
    await until(lambda: on_server(db, table))
    work.cancel()
    await asyncio.wait([work])
    await until(lambda: gone(db, table))
    assert work.cancelled() and await db.get_records(f"SELECT n FROM {table}") == []


@in_task
async def test_a_timeout_frees_the_only_connection(home, db, table):
    endless = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) SELECT COUNT(*) FROM r"
    connection = db.connection
    connection.extra = '{"pool_size": 1}'
    with pytest.raises(TimeoutError, match="'db' was stopped"):
        await sql.fetch(connection, endless if db.conn_type == "sqlite" else slow_query(db, table), timeout=0.2)
    assert await sql.fetch(connection, "SELECT 1") == [(1,)]


@postgres_only
async def test_postgres_stops_the_query_of_a_killed_process(db, table):
    code = f"from aioflow.hooks.databases import PostgresHook; PostgresHook('db').run({slow_query(db, table)!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as child:
        try:
            await until(lambda: on_server(db, table))
        finally:
            child.kill()
    await until(lambda: gone(db, table))


@postgres_only
async def test_listening_resumes_after_a_lost_connection(db, table):
    heard = asyncio.Queue()
    listener = asyncio.create_task(sql.listen(db.connection, table, heard.put_nowait))
    for payload in ("first", "second"):
        assert await heard.get() == ""
        await db.run("SELECT pg_notify(%s, %s)", parameters=[table, payload])
        assert await heard.get() == payload
        await db.run(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query = 'LISTEN \"{table}\"'")
    listener.cancel()
    with suppress(asyncio.CancelledError):
        await listener


async def test_sql_server_through_its_real_driver_and_a_stand_in():
    with TdsServer() as server:
        hook = MsSqlHook(connection=Connection("ms", uri=server.url))
        assert await hook.get_records("SELECT %s", ["it's"]) == [(42,)]
        assert "loader".encode("utf-16-le") in server.logins[0]
        assert server.batches[-3:-1] == ["SELECT N'it''s'", "COMMIT TRAN"]
        await hook.insert_rows("dbo.a]b", [(1, 2)], ["id", "n"], replace=True, replace_index="id")
        assert any(batch.startswith("MERGE INTO [dbo].[a]]b]") and "VALUES (1, 2)" in batch for batch in server.batches)
        with pytest.raises(pymssql.Error, match="thrown on purpose"):
            await hook.run("THROW")
        work = asyncio.create_task(hook.run("WAITFOR DELAY '01:00'"))
        await asyncio.to_thread(server.waiting.wait)
        work.cancel()
        await asyncio.wait([work])
        assert await asyncio.to_thread(server.cancelled.wait, 60)
    with pytest.raises(sql.DatabaseUnreachable):
        await sql.fetch(hook.connection, "SELECT 1")


def test_a_misspelt_hook_argument_is_refused():
    with pytest.raises(TypeError, match="postgres_con_id"):
        PostgresHook(postgres_con_id="db")


def with_extra(db, **extra):
    connection = db.connection
    connection.extra = json.dumps(extra)
    return type(db)(connection=connection)


@servers_only
def test_a_hook_raises_its_library_s_error_for_a_dead_server(db):
    db.connection = dead = db.connection
    dead.port = free_port()
    with pytest.raises((psycopg2.OperationalError, pymysql.OperationalError), match="'db' cannot be reached"):
        db.run("SELECT 1")


@servers_only
def test_the_extras_that_airflow_reads_itself_do_no_harm(db, caplog):
    extra = {"iam": False, "aws_conn_id": "aws", "redshift": True, "cluster-identifier": "c", "placeholder": "%s"}
    if db.conn_type == "mysql":
        extra |= {"charset": "utf-8", "ssl_mode": "PREFERRED", "unix_socket": "", "team": "data"}
    hook = with_extra(db, **extra)
    assert hook.get_first("SELECT 'é🙂'") == ("é🙂",)
    assert ("'team'" in caplog.text) == (db.conn_type == "mysql")
    engine = sqlalchemy.create_engine(hook.get_uri())
    engine.connect().close()
    engine.dispose()
    with pytest.raises(InvalidRequest, match="iam=true"):
        with_extra(db, iam=True).run("SELECT 1")


def test_mysql_s_ssl_mode_is_enforced(mariadb_url):
    authority = trustme.CA()

    class WithTls(MariaDB):
        def start_command(self):
            authority.issue_cert("db.test").private_key_and_cert_chain_pem.write_to_path(pem := self.folder / "tls.pem")
            return [*super().start_command(), f"--ssl-cert={pem}", f"--ssl-key={pem}"]

    def cipher(url, mode, **extra):
        hook = with_extra(MySqlHook(connection=Connection("m", uri=url)), ssl_mode=mode, **extra)
        return hook.get_first("SHOW STATUS LIKE 'Ssl_cipher'")[1]

    with pytest.raises(pymysql.OperationalError, match="SSL is required"):
        cipher(mariadb_url, "REQUIRED")
    with WithTls() as server, authority.cert_pem.tempfile() as ca, trustme.CA().cert_pem.tempfile() as other:
        assert cipher(server.url, "REQUIRED") and cipher(server.url, "VERIFY_CA", ssl={"ca": ca})
        assert not cipher(server.url, "DISABLED")
        for mode, trusted in ("VERIFY_CA", other), ("VERIFY_IDENTITY", ca):
            with pytest.raises(pymysql.OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
                cipher(server.url, mode, ssl_ca=trusted)
        for mode in "VERIFY_CA", "ON":
            with pytest.raises(InvalidRequest, match=mode):
                cipher(server.url, mode)


@servers_only
@in_task
async def test_frames_hold_the_data_under_a_dict_cursor(home, db):
    hook = with_extra(db, cursor="realdictcursor" if db.conn_type == "postgres" else "dictcursor")
    # A dict cannot hold two columns of one name, whatever the version of pandas.
    assert (await hook.get_df("SELECT 1 AS a, 2 AS a")).values.tolist() == [[1, 2]]
    assert (await hook.get_df("SELECT 1 AS a, 2 AS b", df_type="polars")).rows() == [(1, 2)]
    assert await hook.get_first("SELECT 1 AS a") == {"a": 1}


@postgres_only
async def test_bytea_reaches_the_next_task_and_a_sensor_as_bytes(db, home):
    with DAG("binary") as dag:
        task(lambda: db.get_records("SELECT 'abc'::bytea"), task_id="read")()
    assert (await run_dag(dag, home))["read"][1] == await sql.fetch(db.connection, "SELECT 'abc'::bytea") == [(b"abc",)]


@pytest.mark.parametrize(
    ("kind", "stored"), [(DAG, "2024-05-01 00:00:00+00:00"), (AirflowDAG, "2024-05-01T00:00:00+00:00")]
)
async def test_an_airflow_dag_writes_times_to_sqlite_as_airflow_does(home, tmp_path, kind, stored):
    hook = SqliteHook(connection=Connection("s", conn_type="sqlite", host=str(tmp_path / "s.db")))
    await hook.run("CREATE TABLE t (at TEXT, hour TEXT)")
    moment = pendulum.datetime(2024, 5, 1)
    with kind("times", schedule=None, is_paused_upon_creation=False) as dag:
        task(lambda: hook.insert_rows("t", [(moment, moment.time())]), task_id="write", runner="thread")()
    await run_dag(dag, home)
    assert await hook.get_records("SELECT * FROM t") == [(stored, "00:00:00")]


@pytest.mark.parametrize("caller", ["blocking", "async"])
@in_task
async def test_lazy_rows_may_use_the_hook_though_the_pool_is_full(home, db, table, caller):
    hook = with_extra(db, pool_size=1)
    await hook.run(f"CREATE TABLE {table} (n INT)")
    rows = (hook.get_first(f"SELECT {n} * 2") for n in range(3))
    if caller == "async":
        await hook.insert_rows(table, rows, commit_every=2)
    else:
        await asyncio.to_thread(hook.insert_rows, table, rows, commit_every=2)
    assert await hook.get_records(f"SELECT n FROM {table} ORDER BY n") == [(0,), (2,), (4,)]


def test_lazy_rows_are_read_in_the_caller_s_thread_and_a_failure_commits_no_more(db, table):
    db.run(f"CREATE TABLE {table} (n INT)")
    with closing(sqlite3.connect(":memory:")) as source:
        db.insert_rows(table, source.execute("SELECT 1 UNION SELECT 2"))
    with pytest.raises(ZeroDivisionError):
        db.insert_rows(table, ([1 // (1500 - n)] for n in range(2000)), commit_every=0)
    assert db.get_records(f"SELECT n FROM {table} ORDER BY n") == [(1,), (2,)]


@postgres_only
@pytest.mark.parametrize(("kind", "read"), [(SdkDAG, "a;"), (AirflowDAG, "z"), (DAG, "z")])
async def test_which_statement_of_a_text_gives_the_rows(db, table, home, kind, read):
    def query():
        db.run(f"CREATE TABLE {table} (s TEXT)")
        with pytest.raises(psycopg2.DataError):
            db.run(f"INSERT INTO {table} VALUES ('undone') RETURNING s; SELECT 1 / 0", True, handler=fetch_all_handler)
        texts = [
            f"-- a; note\nSELECT 'a;'; INSERT INTO {table} VALUES ('5%'); SELECT 'z'",
            "SET timezone = 'UTC'; SELECT 'z'",
            "SELECT 'z'; -- the end",
            "SELECT replace('\\', '\\', ';')",
            f"SELECT string_agg(s, ',') FROM {table}",
        ]
        return [db.get_first(text)[0] for text in texts]

    with kind("d", schedule=None) as dag:
        task(query, runner="thread")()
    _, found, log = (await run_dag(dag, home))["query"]
    assert found == [read, "z", "z", ";", "5%"], log


@postgres_only
@pytest.mark.parametrize(("kind", "read"), [(SdkDAG, "a"), (AirflowDAG, "z")])
async def test_cursors_and_frames_read_the_same_statement_as_the_hook(db, home, kind, read):
    text = "SELECT 'a' AS s; SELECT 'z' AS s"

    def query():
        with closing(db.get_conn()) as conn, conn.cursor(cursor_factory=load("psycopg2.extras:DictCursor")) as cursor:
            cursor.execute(text)
            return [cursor.fetchone()["s"], db.get_df(text)["s"][0], db.get_df(text, df_type="polars")["s"][0]]

    with kind("d", schedule=None) as dag:
        task(query, runner="thread")()
    _, found, log = (await run_dag(dag, home))["query"]
    assert found == [read] * 3, log


@postgres_only
async def test_an_airflow_3_sensor_refuses_several_queries(db, home):
    with SdkDAG("d", schedule=None) as dag:
        SqlSensor(task_id="wait", conn_id=db.get_conn_id(), sql="SELECT false; SELECT true")
    state, _, log = (await run_dag(dag, home))["wait"]
    assert (state, "Give one query" in log) == ("failed", True)
