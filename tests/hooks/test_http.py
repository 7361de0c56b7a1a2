import asyncio
import base64
import datetime
import gzip
import ipaddress
import json
import logging
import ssl
import threading
import tracemalloc
import zlib

import httpx
import pytest
import requests
import tenacity
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.http_server import HttpServer
from support.servers import free_port
from support.tasks import in_task

from aioflow.connections import Connection, http, http_pool
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.http import HttpHook


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


@pytest.fixture
def api(http_server, monkeypatch):
    fields = {"conn_type": "http", "host": f"{http_server.url}/v1", "login": "ann", "password": "first-pw-1"}
    monkeypatch.setenv("AIOFLOW_CONN_API", json.dumps({**fields, "extra": {"X-Api-Key": "key-123", "timeout": "90"}}))
    return http_server


def test_a_hook_blocks_off_the_loop_and_gives_a_requests_style_response(api, caplog):
    caplog.set_level(logging.INFO)
    api.routes["/v1/items"] = lambda handler: handler.reply('\ufeff{"name": "é"}', headers={"Link": '</2>; rel="next"'})
    response = HttpHook("GET", "api").run("/items?kept=1", {"tag": ["a b", "c"], "absent": None})
    assert (response.ok, response.reason, response.json()) == (True, "OK", {"name": "é"})
    assert response.links["next"]["url"] == "/2"
    [seen] = api.seen
    assert seen.path == "/v1/items?kept=1&tag=a+b&tag=c"
    assert (seen.headers["Authorization"], seen.headers["X-Api-Key"]) == (basic("ann:first-pw-1"), "key-123")
    assert "timeout" not in seen.headers and "kept=1" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "kind", "body"),
    [
        ({"data": {"a": "b c"}}, "application/x-www-form-urlencoded", b"a=b+c"),
        ({"data": "é", "headers": {"Content-Type": "text/plain"}}, "text/plain", "é".encode()),
        ({"json": [1]}, "application/json", b"[1]"),
        ({"data": {"a": "b"}, "files": {"f": ("f.txt", b"inside")}}, "multipart/form-data", b"inside"),
    ],
)
async def test_bodies_are_sent_as_requests_sends_them(api, arguments, kind, body):
    await HttpHook("POST", "api").run("x", **arguments)
    assert api.seen[0].headers["Content-Type"].startswith(kind) and body in api.seen[0].body


async def test_a_bad_status_raises_unless_that_is_turned_off(api):
    api.routes["/v1/x"] = lambda handler: handler.reply("busy", 429, {"Retry-After": "7"})
    with pytest.raises(http.HttpStatusError, match=r"^429:Too Many Requests"):
        await HttpHook("GET", "api").run("x")
    response = await HttpHook("GET", "api").run("x", extra_options={"check_response": False})
    assert (bool(response), response.retry_after) == (False, 7)
    with pytest.raises(tenacity.RetryError):
        await HttpHook("GET", "api").run_with_advanced_retry({"stop": tenacity.stop_after_attempt(3)}, "x")
    assert len(api.seen) == 5


def test_get_conn_is_a_requests_session_with_the_credentials(api):
    hook = HttpHook("GET", "api", auth_type=requests.auth.HTTPBasicAuth)
    with hook.get_conn() as session:
        session.get(hook.url_from_endpoint("x"))
    hook.run("x")
    assert [seen.headers["Authorization"] for seen in api.seen] == [basic("ann:first-pw-1")] * 2


async def test_an_auth_flow_can_answer_a_challenge(api):
    challenge = {"WWW-Authenticate": 'Digest realm="r", nonce="n", qop="auth"'}
    api.routes["/v1/x"] = lambda h: h.reply("in") if h.headers["Authorization"] else h.reply("", 401, challenge)
    assert (await HttpHook("GET", "api", auth_type=httpx.DigestAuth).run("x")).text == "in"


@pytest.mark.parametrize(
    ("uri", "endpoint", "url"),
    [
        ("https://h.test/api", "x", "https://h.test/api/x"),
        ("http://h.test:8443/https", "/x", "https://h.test:8443/x"),
        ("http://https%3A%2F%2Fh.test%2Fv1%2F:8443", "x", "https://h.test:8443/v1/x"),
        ("http://h.test", "@other.test", "http://h.test/@other.test"),
        ("http://h.test", "http://h.test:80/next", "http://h.test:80/next"),
    ],
)
def test_an_endpoint_joins_the_connections_address(uri, endpoint, url):
    assert http.url_for(Connection(uri=uri), endpoint) == url


async def test_credentials_do_not_leave_the_connections_server(api):
    with HttpServer() as other:
        api.routes["/v1/a"] = lambda handler: handler.reply("", 307, {"Location": "b", "Set-Cookie": "s=1"})
        api.routes["/v1/b"] = lambda handler: handler.reply("", 302, {"Location": f"{other.url}/c"})
        response = await HttpHook("POST", "api").run("a", "body")
        with pytest.raises(InvalidRequest, match="another server"):
            await HttpHook("GET", "api").run(f"{other.url}/c")
    assert [each.status_code for each in response.history] == [307, 302]
    assert (api.seen[1].body, api.seen[1].headers["X-Api-Key"], api.seen[1].headers["Cookie"]) == (
        b"body",
        "key-123",
        "s=1",
    )
    [seen] = other.seen
    assert seen.method == "GET" and not {"authorization", "x-api-key", "cookie"} & set(map(str.lower, seen.headers))


async def test_bad_requests_are_refused_by_name(http_server):
    http_server.routes["/loop"] = lambda handler: handler.reply("", 302, {"Location": "/loop"})
    with pytest.raises(http.HttpError, match="still redirecting after 3"):
        await http.request("GET", f"{http_server.url}/loop", max_redirects=3)
    with pytest.raises(http.HttpError, match="line break"):
        await http.request("GET", http_server.url, headers={"X-Note": "a\r\nX-Added: b"})
    with pytest.raises(InvalidRequest, match="'timeuot' is not an HTTP option"):
        await http.request("GET", http_server.url, timeuot=1)
    with pytest.raises(InvalidRequest, match="not an http"):
        await http.request("GET", "just/a/path")
    with pytest.raises(http.HttpUnreachable) as refused:
        await http.request("GET", f"http://u:url-pw-9@127.0.0.1:{free_port()}/?token=abc")
    assert "url-pw-9" not in str(refused.value) and "abc" not in str(refused.value)


async def test_the_deadline_covers_a_body_that_drips(http_server):
    def drip(handler):
        handler.reply(headers={"Content-Length": 10**6})
        while not http_server.release.wait(0.01):
            handler.wfile.write(b"x")

    http_server.routes["/"] = drip
    with pytest.raises(http.HttpUnreachable, match=r"within 0\.2 s"):
        await http.request("GET", http_server.url, timeout=0.2)


@pytest.mark.parametrize("wbits", [15, -15, 31], ids=["zlib", "bare", "gzip"])
async def test_deflate_is_read_with_any_header(http_server, wbits):
    body = zlib.compress(b"abc" * 99, wbits=wbits)
    http_server.routes["/"] = lambda handler: handler.reply(body, headers={"Content-Encoding": "deflate"})
    assert (await http.request("GET", http_server.url)).text == "abc" * 99


@pytest.mark.parametrize(
    ("body", "coding"),
    [
        (gzip.compress(zlib.compress(b"abc")), "deflate, GZIP"),
        (gzip.compress(b"abc"), "identity, gzip"),
        (gzip.compress(b"abc") + bytes(9), "gzip"),
    ],
    ids=["stacked", "identity", "padded"],
)
async def test_each_coding_is_undone(http_server, body, coding):
    headers = {"Content-Encoding": coding, "Content-Type": "text/plain; charset=hex"}
    http_server.routes["/"] = lambda handler: handler.reply(body, headers=headers)
    assert (await http.request("GET", http_server.url, timeout=(3, None))).text == "abc"


async def test_a_body_that_is_cut_before_its_first_byte_is_not_taken_for_an_empty_one(http_server):
    body = gzip.compress(b"abc")[:10]
    http_server.routes["/"] = lambda handler: handler.reply(body, headers={"Content-Encoding": "gzip"})
    with pytest.raises(http.HttpError, match="cut short"):
        await http.request("GET", http_server.url)


async def test_odd_redirects(http_server):
    for path, target in {"/cookie": "/end", "/nowhere": "", "/broken": "http://127.0.0.1:99999/"}.items():
        headers = {"Location": target, "Set-Cookie": "name=é"}
        http_server.routes[path] = lambda handler, headers=headers: handler.reply(status=302, headers=headers)
    http_server.routes["/end"] = lambda handler: handler.reply(handler.headers["Cookie"])
    assert (await http.request("GET", f"{http_server.url}/cookie")).text == "name=é"
    assert (await http.request("GET", f"{http_server.url}/nowhere")).status_code == 302
    with pytest.raises(http.HttpError, match="redirected to an address that cannot be used"):
        await http.request("GET", f"{http_server.url}/broken")


async def test_the_size_cap_holds_while_a_body_is_inflated(http_server):
    bodies = {"/big": gzip.compress(bytes(2**20)) * 40, "/two": gzip.compress(b"a") * 2}
    bodies["/cut"] = gzip.compress(b"hello world")[:-6]
    for path, body in bodies.items():
        http_server.routes[path] = lambda handler, body=body: handler.reply(body, headers={"Content-Encoding": "gzip"})
    assert (await http.request("GET", f"{http_server.url}/two")).text == "aa"
    with pytest.raises(http.HttpError, match="cut short"):
        await http.request("GET", f"{http_server.url}/cut")
    tracemalloc.start()
    try:
        with pytest.raises(http.HttpTooLarge):
            await http.request("GET", f"{http_server.url}/big", max_bytes=1000)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


async def test_a_proxy_is_used_when_asked_for_but_never_taken_from_the_environment_for_loopback(
    http_server, monkeypatch
):
    with HttpServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        await http.request("GET", f"{http_server.url}/direct")
        await http.request("GET", f"{http_server.url}/proxied", proxies={"http": proxy.url})
    assert [seen.path for seen in http_server.seen + proxy.seen] == ["/direct", f"{http_server.url}/proxied"]


async def test_certificates_are_verified(tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    start, end = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, start, end)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, encoding = tmp_path / "server.pem", serialization.Encoding.PEM
    private = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    pem.write_bytes(certificate.public_bytes(encoding) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with HttpServer(tls) as server:
        with pytest.raises(http.HttpError, match="CERTIFICATE_VERIFY_FAILED") as refused:
            await http.request("GET", server.url)
        assert not isinstance(refused.value, http.HttpUnreachable)
        assert await http.request("GET", server.url, verify=str(pem))
        assert await http.request("GET", server.url, verify="false")


@in_task
async def test_a_socket_is_reused_until_the_credential_changes_and_keeps_no_cookie(home, api, monkeypatch):
    api.routes["/v1/x"] = lambda handler: handler.reply(headers={"Set-Cookie": "session=1"})
    hook = HttpHook("GET", "api")
    await hook.run("x")
    await hook.run("x")
    monkeypatch.setenv("AIOFLOW_CONN_API", hook.connection.to_json().replace("first-pw-1", "second-pw-2"))
    await hook.run("x")
    first, second, third = api.seen
    assert first.client_port == second.client_port != third.client_port
    assert "Cookie" not in second.headers
    assert third.headers["Authorization"] == basic("ann:second-pw-2")


@in_task
async def test_a_dead_host_is_capped_holds_up_no_other_and_cancelling_frees_its_slots(home, http_server, monkeypatch):
    monkeypatch.setenv("AIOFLOW_HTTP_PER_HOST", "3")
    arrived = threading.Semaphore(0)
    http_server.routes["/hang"] = lambda handler: (arrived.release(), http_server.release.wait())
    stuck = [asyncio.create_task(http.request("GET", f"{http_server.url}/hang")) for _ in range(20)]
    for _ in range(3):
        await asyncio.to_thread(arrived.acquire)
    with HttpServer() as healthy:
        assert await http.request("GET", healthy.url)
    assert len(http_server.seen) == 3
    for each in stuck:
        each.cancel()
    await asyncio.wait(stuck)
    assert all(await asyncio.gather(*(http.request("GET", http_server.url) for _ in range(30))))
    assert len({seen.client_port for seen in http_server.seen if seen.path == "/"}) == 3


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_the_authority_that_requests_would_trust_is_trusted(tmp_path, monkeypatch, variable):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    with HttpServer(tls) as server:
        assert (await http.request("GET", server.url)).text == "ok"
        with pytest.raises(http.HttpError, match="CERTIFICATE_VERIFY_FAILED"):
            await http.request("GET", server.url, trust_env=False)


@pytest.mark.parametrize(
    ("host", "direct"),
    [("192.0.2.7", True), ("192.0.2.200", False), ("[2001:db8::1]", True), ("a.test", True), ("b.example", False)],
)
def test_no_proxy_takes_ranges(monkeypatch, host, direct):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", ".test, 192.0.2.0/25,2001:db8::/32")
    assert (http_pool.HttpPool()._proxy_from_environment(httpx.URL(f"http://{host}:8080/")) is None) == direct


@pytest.mark.parametrize("pooled", [True, False])
def test_a_subclass_has_a_default_host_and_headers(http_server, pooled):
    class Tenant(HttpHook):
        default_host = http_server.url
        default_headers = {"X-Tenant": "a", "X-Kind": "usual"}

    Tenant("GET", None, adapter=None if pooled else requests.adapters.HTTPAdapter()).run("x", headers={"x-kind": "own"})
    [seen] = http_server.seen
    assert (seen.path, seen.headers["X-Tenant"], seen.headers.get_all("X-Kind")) == ("/x", "a", ["own"])


@in_task
async def test_a_kept_connection_that_the_server_closes_fails_nothing_and_repeats_no_post(
    home, http_server, monkeypatch
):
    def once_per_connection(handler):
        if hasattr(handler, "used"):
            handler.close_connection = True
        else:
            handler.used = True
            handler.reply("ok")

    http_server.routes["/"] = once_per_connection
    for _ in range(2):
        assert (await http.request("GET", http_server.url)).text == "ok"
    monkeypatch.setattr(http_pool, "_SURELY_OPEN", 0)
    assert (await http.request("POST", http_server.url)).text == "ok"
    monkeypatch.setattr(http_pool, "_SURELY_OPEN", 3600)
    with pytest.raises(http.HttpUnreachable):
        await http.request("POST", http_server.url)
    assert [seen.method for seen in http_server.seen] == ["GET", "GET", "GET", "POST", "POST"]


@pytest.mark.parametrize(
    ("kind", "encoding", "text"),
    [
        ("text/csv", "latin-1", "Köln\nSão Paulo"),
        ("text/csv", "utf-8", "Köln\n東京"),
        ("text/csv; charset=cp1251", "cp1251", "Жизнь\nЩит"),
        ("text/csv; charset=unheard-of", "utf-8", "Köln\n東京"),
        ("application/octet-stream", "utf-16", "Köln\n東京"),
        ("application/octet-stream", "shift_jis", "これは日本語の文章です。\n文字コードは本文から推測されます。"),
    ],
)
async def test_text_keeps_its_letters(http_server, kind, encoding, text):
    http_server.routes["/"] = lambda handler: handler.reply(text.encode(encoding), headers={"Content-Type": kind})
    response = await http.request("GET", http_server.url)
    assert response.text == text
    assert list(response.iter_lines(decode_unicode=True)) == text.split("\n")
    response.encoding = "ascii"
    assert "\ufffd" in response.text
