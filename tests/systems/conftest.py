import importlib.util
import json
import os
import shutil
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import support.programs
from support.mail import MailServer
from support.programs import listening, serving
from support.s3 import S3Server
from support.servers import free_port, missing

from aioflow.hooks.s3 import S3Hook
from aioflow.hooks.snowflake import SnowflakeHook


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """Keep the clients from the developer's own accounts, from proxies and from cloud metadata services."""
    for name in os.environ:
        if name.upper().startswith(("AWS_", "AIRFLOW_", "KUBE", "SPARK_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "KUBECONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true")


@pytest.fixture
def mail(tmp_path, monkeypatch):
    with MailServer(tmp_path) as server:
        monkeypatch.setenv("AIRFLOW_CONN_SMTP_DEFAULT", server.uri)
        yield server


@pytest.fixture(scope="session")
def s3_server():
    with S3Server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The server, with an empty bucket of this test's own and a blocking boto3 client."""
    monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", s3_server.connection())
    s3_server.answer, s3_server.bucket = None, f"b-{uuid.uuid4().hex[:12]}"
    s3_server.client = getattr(s3_server, "client", None) or S3Hook().get_conn()
    s3_server.client.create_bucket(Bucket=s3_server.bucket)
    s3_server.requests.clear()
    return s3_server


@pytest.fixture(scope="session")
def snowflake_server(s3_server, tmp_path_factory):
    if not all(map(importlib.util.find_spec, ["fakesnow", "duckdb_extension_httpfs"])):
        missing("fakesnow is not installed: it is in the `servers` extra")
    folder, port = tmp_path_factory.mktemp("snowflake"), free_port()
    script = Path(support.programs.__file__).with_name("snowflake_server.py")
    argv = [sys.executable, "-P", script, str(port), s3_server.address, folder / "queries"]
    with serving(argv, folder / "log", lambda: listening(port), env={"HOME": str(folder)}):
        yield port, folder / "queries"


@pytest.fixture
def snowflake(snowflake_server, monkeypatch):
    """A database of this test's own, behind the default connection."""
    port, record = snowflake_server
    extra = {"account": "test", "protocol": "http", "database": f"db_{uuid.uuid4().hex[:8]}", "network_timeout": 60}
    fields = {"conn_type": "snowflake", "login": "me", "password": "snow-Pw-3d77f1", "schema": "staging"}
    fields |= {"host": "127.0.0.1", "port": port, "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_SNOWFLAKE_DEFAULT", json.dumps(fields))
    record.write_text("")
    return SimpleNamespace(
        hook=SnowflakeHook(), fields=fields, queries=lambda: list(map(json.loads, record.read_text().splitlines()))
    )


@pytest.fixture
def spark(monkeypatch, tmp_path):
    """Local mode, from a Spark that is not on PATH."""
    if not importlib.util.find_spec("pyspark") or not shutil.which("java"):
        missing("Spark is not installed: it needs the `servers` extra and Java")
    (tmp_path / "spark-defaults.conf").write_text("spark.ui.enabled false\nspark.driver.host 127.0.0.1\n")
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("SPARK_LOCAL_HOSTNAME", "localhost")
    monkeypatch.setenv("SPARK_SUBMIT_OPTS", "-XX:TieredStopAtLevel=1")
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", json.dumps({"conn_type": "spark", "host": "local[1]"}))
