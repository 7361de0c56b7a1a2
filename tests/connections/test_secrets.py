import base64
import html
import json
import shlex
import stat
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, quote_plus

import httpx
import pytest

from aioflow.connections import Connection, Variable, get_connection
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest, StoreError
from aioflow.model.settings.environment import register_environment
from aioflow.secrets import masking as secrets
from aioflow.secrets.vault import Vault

AWKWARD = "Zq9 p@ss/w'rd\"\\é&+%\tXk7"

FORMS = {
    "plain": str,
    "percent": lambda text: quote(text, safe=""),
    "path": quote,
    "form": quote_plus,
    "httpx": lambda text: httpx.URL("http://localhost").copy_with(username="u", password=text).userinfo.decode(),
    "json": json.dumps,
    "json in json": lambda text: json.dumps(json.dumps(text)),
    "repr": repr,
    "repr of json": lambda text: repr(json.dumps({"password": text})),
    "bytes": lambda text: repr(text.encode()),
    "html": html.escape,
    "shell": shlex.quote,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_password_is_masked_in_every_form(form):
    Connection("c", login="u", password=AWKWARD).register_secrets()
    for padding in range(5):
        masked = secrets.mask("é" * padding + "x" * padding + form(AWKWARD))
        assert "***" in masked and "Zq9" not in masked and "Xk7" not in masked


def test_a_basic_auth_header_is_masked():
    Connection("c", login="ann", password="pw").register_secrets()
    assert secrets.mask("Basic " + base64.b64encode(b"ann:pw").decode()) == "Basic ***"


def test_secrets_that_overlap_leave_nothing_of_either():
    for secret in ("alpha-beta", "beta-gamma", "alpha-b"):
        secrets.register(secret)
    assert secrets.mask("<alpha-beta-gamma> alpha-b") == "<***> ***"


def test_a_short_secret_is_masked_as_a_whole_word():
    secrets.register("4821")
    assert secrets.mask(r"pin=4821 at 1748215 x\n4821 %3A4821 4821") == r"pin=*** at 1748215 x\n*** %3A*** ***"


@pytest.mark.parametrize("password", ["pw", "airflow", "postgres"])
def test_a_tiny_or_default_password_is_masked_only_in_urls(password):
    secrets.register(password)
    assert secrets.mask(f"import {password}; db://u:{password}@host") == f"import {password}; db://u***host"


@pytest.mark.parametrize("length", [7, 10, 11, 14, 15, 30])
def test_a_secret_is_found_wherever_it_lies_however_few_places_are_looked_at(monkeypatch, length):
    monkeypatch.setattr(secrets, "_known", set())
    monkeypatch.setattr(secrets, "_index", secrets._Index())
    earlier, secret = "an-earlier-and-longer-secret", "Zq7Xw2Vk9Jp4Hm6Ft8Dc3Bn5Rg1Ls0"[:length]
    secrets.register(earlier)
    secrets.register(secret)
    for before in (*range(13), *range(3 * 2**16 - 30, 3 * 2**16 + 2)):
        for each in earlier, secret:
            assert secrets.mask(" " * before + each) == " " * before + "***"


def test_each_line_of_a_private_key_is_masked():
    secrets.register(f"-----BEGIN KEY-----\n{'A1' * 32}\n{'B2' * 32}\n-----END KEY-----\n")
    assert secrets.mask(f"line {'B2' * 32}") == "line ***"


def test_thousands_of_secrets_are_all_masked_as_they_arrive():
    for number in range(3000):
        secrets.register(f"token-{number:05}")
        assert secrets.mask(f"got token-{number:05}, token-99999") == "got ***, token-99999"
    assert not secrets.holds_secret("token-")


def test_the_environment_is_masked_before_anything_reads_it(monkeypatch):
    extra = {"region": "north-one", "nested": {"Api-Key": "key-0001"}, "Authorization": "Bearer tok-0002"}
    monkeypatch.setenv("AIRFLOW_CONN_A", json.dumps({"conn_type": "http", "password": "pass-0003", "extra": extra}))
    monkeypatch.setenv("AIRFLOW_CONN_BROKEN", "{")
    monkeypatch.setenv("AIRFLOW_VAR_SLACK_TOKEN", "var-0004")
    monkeypatch.setenv("AIOFLOW_VAR_SETTINGS", '{"db_password": "var-0005", "colour": "deep-blue"}')
    register_environment()
    text = "key-0001 tok-0002 pass-0003 var-0004 var-0005 north-one deep-blue"
    assert secrets.mask(text) == "*** *** *** *** *** north-one deep-blue"


def test_vaults_that_race_share_one_private_key(home):
    with ThreadPoolExecutor(4) as threads:
        sealed = list(threads.map(lambda _: Vault(home).encrypt("plain"), range(4)))
    assert [Vault(home).decrypt(text) for text in sealed] == ["plain"] * 4
    assert [stat.S_IMODE(file.stat().st_mode) for file in home.iterdir()] == [0o600]


def test_a_wrong_or_lost_key_is_named_and_no_new_one_is_made(home, monkeypatch):
    monkeypatch.setenv("AIOFLOW_SECRET_KEY", "the first phrase")
    sealed = Vault(home).encrypt("plain")
    for key in ("another phrase", ""):
        monkeypatch.setenv("AIOFLOW_SECRET_KEY", key)
        with pytest.raises(StoreError, match="AIOFLOW_SECRET_KEY"):
            Vault(home).decrypt(sealed)
    assert not home.exists()


@pytest.mark.parametrize(
    ("uri", "fields"),
    [
        (
            "postgresql://u:p%40%2F@Host:5/d",
            {"login": "u", "password": "p@/", "host": "Host", "port": 5, "schema": "d"},
        ),
        ("mysql://u:p@s#s:x@h", {"login": "u", "password": "p@s#s:x", "host": "h"}),
        ("http://https://u:p@example.test:8443", {"host": "https://example.test", "port": 8443, "password": "p"}),
        ("http://https%3A%2F%2Fexample.test%2Fapi", {"host": "https://example.test/api"}),
        ("aws://k:s@/?region_name=north", {"host": "", "schema": "", "extra_dejson": {"region_name": "north"}}),
        ("google-cloud://?__extra__=%7B%22n%22%3A+1%7D", {"conn_type": "google_cloud", "extra_dejson": {"n": 1}}),
        ("spark://local%5B%2A%5D", {"host": "local[*]"}),
        ("http://%5B%3A%3A1%5D:8080", {"host": "[::1]", "port": 8080}),
        ("postgres://[::1]:5432", {"host": "::1", "port": 5432}),
    ],
)
def test_a_uri_is_read_and_written_back(uri, fields):
    connection = Connection.parse("c", uri)
    for copy in (connection, Connection.parse("c", connection.get_uri()), Connection.parse("c", connection.to_json())):
        assert {name: getattr(copy, name) for name in fields} == fields


@pytest.mark.parametrize(
    "text", ["db://u:hidden/one@h/d", "hidden", '{"password": "hidden"', '{"pasword": "hidden"}', '{"extra": "hidden"}']
)
def test_a_malformed_connection_is_refused_without_repeating_it(text):
    with pytest.raises(InvalidRequest, match="Connection 'c'") as refusal:
        Connection.parse("c", text)
    assert "hidden" not in str(refusal.value)


def test_what_is_missing_says_how_to_add_it():
    with pytest.raises(AirflowNotFoundException, match="AIOFLOW_CONN_NOWHERE"):
        get_connection("nowhere")
    with pytest.raises(KeyError, match="aioflow variables set nothing"):
        Variable.get("nothing")
    assert Variable.get("nothing", default_var=None) is None
    assert Variable.get("nothing", default=3) == 3
