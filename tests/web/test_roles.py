"""Named tokens, roles and sessions, through the REST API."""

import asyncio
import re

import httpx
import pytest
from fastapi import FastAPI
from support.sample_dags import sample_dags
from support.serving import BEARER, TOKEN, listening

from aioflow import Engine, Role
from aioflow.web import create_app


def stranger(app, prefix=""):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://localhost{prefix}")


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.fixture
async def tokens(engine):
    return {role: await engine.create_token(f"the-{role}", role) for role in Role}


@pytest.fixture
async def follower(engine, home):
    async with Engine(sample_dags(), home=home) as follower:
        assert not follower.is_leader
        yield follower


def mounted(app):
    host = FastAPI()
    host.mount("/ops/flows", app)
    return host


@pytest.mark.parametrize("given_by", ["token", "host"])
async def test_each_route_refuses_each_role_below_its_own_and_no_other(follower, tokens, given_by):
    if given_by == "token":
        app, proofs = create_app(follower, token=TOKEN), {role: bearer(text) for role, text in tokens.items()}
    else:
        app = create_app(follower, authenticate=lambda request: {"name": "x", "role": request.headers["x-role"]})
        proofs = {role: {"x-role": role} for role in Role}
    operations = {
        (method.upper(), path): operation.get("x-role")
        for path, methods in app.openapi()["paths"].items()
        for method, operation in methods.items()
    }
    assert {path for (_, path), role in operations.items() if role is None} == {"/api/v2/monitor/health", "/auth/token"}
    changes_by_viewers = {name for name, role in operations.items() if role == "viewer" and name[0] != "GET"}
    assert changes_by_viewers == {("DELETE", "/api/v2/me/session")}
    for (method, path), role in operations.items():
        if "/tokens" in path or (method != "GET" and re.search("/variables|/connections", path)):
            assert role == "admin", path

    order, refusals = ["viewer", "operator", "admin"], 0
    async with stranger(mounted(app), "/ops/flows") as client:
        for (method, path), needed in operations.items():
            for role in Role if needed else ():
                # The unknown parameter ends a call that is let in before it can change or stream anything.
                address = re.sub("{.*?}", "1", path) + "?unknown=1"
                response = await client.request(method, address, headers=proofs[role], json={})
                if order.index(role) < order.index(needed):
                    refusals += 1
                    assert response.status_code == 403, (method, path, role)
                    assert f"needs the role {needed}" in response.json()["detail"]
                else:
                    assert response.status_code in (404, 422), (method, path, role)
    assert refusals >= 50


async def test_a_route_that_is_added_later_is_safe(engine, tokens):
    app = create_app(engine, token=TOKEN)

    @app.get("/api/v2/novelty")
    @app.get("/novelty")
    async def unlisted():
        return "seen"

    @app.get("/api/v2/version/careless")
    async def changes_something_on_a_read():
        await engine.set_variable("colour", "red")

    async with stranger(app) as client:
        for path in ("/api/v2/novelty", "/novelty", "/api/v2/version/careless"):
            assert await engine.variables() == []
            statuses = [(await client.get(path, headers=bearer(tokens[role]))).status_code for role in Role]
            assert statuses == [403, 403, 200]


async def test_an_operator_steers_work_and_the_trail_says_so(follower, tokens):
    async with stranger(mounted(create_app(follower, token=TOKEN)), "/ops/flows/api/v2") as api:
        api.headers = bearer(tokens["operator"])
        assert (await api.get("/me")).json() == {"name": "the-operator", "role": "operator", "can_sign_out": False}
        run = "/dags/approval/dagRuns/r"
        for method, path, body in (
            ("POST", "/dags/approval/dagRuns", {"dag_run_id": "r"}),
            ("POST", f"{run}/cancel", {"reason": "Wrong input."}),
            ("POST", f"{run}/clear", {"dry_run": True}),
            ("POST", f"{run}/clear", {"dry_run": False}),
            ("PATCH", run, {"state": "success"}),
            ("PATCH", "/dags/orders", {"is_paused": True}),
            ("PATCH", "/dags/orders", {"is_paused": False}),
            ("POST", "/signals/go", {}),
            ("POST", "/pools", {"name": "db", "slots": 2}),
            ("DELETE", "/pools/db", None),
            ("PUT", "/schedules/nightly", {"dag_id": "orders", "schedule": "@yearly"}),
            ("POST", "/assets/events", {"uri": "s3://a"}),
        ):
            (await api.request(method, path, json=body)).raise_for_status()
        logs = (await api.get("/eventLogs?owner=the-operator")).json()["event_logs"]
        assert [log["event"] for log in reversed(logs)] == [
            *("trigger", "cancel", "clear", "mark", "pause", "unpause", "send", "set_pools", "delete_pool"),
            *("set_schedule", "update_assets"),
        ]
        [found] = (await api.get("/eventLogs?search=WRONG+cancel&dag_id=approval&run_id=r")).json()["event_logs"]
        assert (found["via"], found["role"], found["details"]) == ("token", "operator", {"reason": "Wrong input."})


async def test_a_change_that_a_role_does_not_allow_is_in_the_trail(follower, tokens):
    async with stranger(create_app(follower, token=TOKEN), "/api/v2") as api:
        for headers, status in ({}, 401), (bearer(tokens["viewer"]), 403):
            assert (await api.get("/variables", headers=headers)).status_code == status
            assert (await api.delete("/pools/db", headers=headers)).status_code == status
    [entry] = (await follower.audit(action="refused")).items
    assert (entry.actor, entry.role, entry.details) == ("the-viewer", "viewer", {"attempt": "DELETE /api/v2/pools/db"})


async def test_an_admin_makes_and_revokes_tokens(api):
    made = await api.post("/tokens", json={"name": "deploys", "role": "operator", "expires_in": "90d"})
    token = made.json()["token"]
    assert "already" in (await api.post("/tokens", json={"name": "deploys"})).json()["detail"]
    listed = await api.get("/tokens?search=oper")
    assert token not in listed.text
    assert [(one["name"], one["created_by"]) for one in listed.json()["tokens"]] == [("deploys", "access token")]
    assert (await api.post("http://localhost/auth/token", json={"password": token})).status_code == 201
    assert (await api.delete("/tokens/deploys")).status_code == 204
    assert (await api.delete("/tokens/deploys")).status_code == 404
    assert (await api.get("/dags", headers=bearer(token))).status_code == 401


async def test_a_token_expires(home, clock):
    async with Engine(home=home, clock=clock) as engine, stranger(create_app(engine, token=TOKEN)) as client:
        await client.post("/", data={"token": await engine.create_token("guest", expires_in="2h")})
        await clock.advance(7199)
        assert (await client.get("/api/v2/dags")).status_code == 200
        await clock.advance(1)
        assert (await client.get("/api/v2/dags")).status_code == 401


async def test_revoking_ends_a_token_s_sessions_and_streams_in_every_process(engine, follower, tokens):
    app = mounted(create_app(follower, token=TOKEN))
    async with listening(app) as url, httpx.AsyncClient(base_url=f"{url}/ops/flows", timeout=60) as browser:
        await browser.post("/", data={"token": tokens["viewer"]})
        async with browser.stream("GET", "/api/v2/events?dag_id=orders") as stream:
            lines = stream.aiter_lines()
            await engine.trigger("orders", run_id="before")
            while "before" not in await anext(lines):
                pass
            await engine.revoke_token("the-viewer")
            await engine.trigger("orders", run_id="later")
            async with asyncio.timeout(60):
                assert [line async for line in lines if "later" in line] == []
        await engine.create_token("the-viewer")
        assert (await browser.get("/api/v2/dags")).status_code == 401
        assert "Sign in" in (await browser.get("/")).text


@pytest.mark.parametrize("named", [False, True])
async def test_signing_out_ends_that_session_alone_even_for_a_copy_of_its_cookie(follower, tokens, named):
    app, token = create_app(follower, token=TOKEN), tokens["viewer"] if named else TOKEN
    async with stranger(app) as browser, stranger(app) as other:
        for each in (browser, other):
            await each.post("/", data={"token": token})
        assert (await browser.get("/api/v2/me")).json()["can_sign_out"]
        [(name, cookie)] = browser.cookies.items()
        assert "set-cookie" not in (await browser.get("/?code=spent")).headers
        assert (await browser.delete("/api/v2/me/session")).status_code == 204
        assert (await other.get("/api/v2/me")).status_code == 200
        assert (await other.delete("/api/v2/me/session", headers=BEARER)).status_code == 400
    async with stranger(app) as client:
        digest, session, *rest = cookie.split(".")
        for tried in (cookie, ".".join(["", session[::-1], *rest]), f"{digest}.{session}", ""):
            assert (await client.get("/api/v2/me", headers={"cookie": f"{name}={tried}"})).status_code == 401


@pytest.mark.parametrize(
    ("verdict", "default", "name", "role"),
    [
        (True, "admin", "unnamed user", "admin"),
        ("a-session-secret", "admin", "unnamed user", "admin"),
        ({"id": "u7", "name": "On call"}, "admin", "u7", "admin"),
        ({"id": "u7", "name": "On call", "role": "staff"}, "admin", "u7", "admin"),
        ({"id": "u7", "name": "On call", "role": None}, "viewer", "u7", "viewer"),
        ({"name": "ops", "role": "Operator"}, "viewer", "ops", "operator"),
        (Role.OPERATOR, "viewer", "unnamed user", "operator"),
        ("viewer", "admin", "unnamed user", "viewer"),
        ("admin", "viewer", "unnamed user", "viewer"),
    ],
)
async def test_a_host_s_function_may_give_the_name_and_the_role(home, verdict, default, name, role):
    app = create_app(Engine(home=home), authenticate=lambda request: verdict, default_role=default)
    async with stranger(app) as client:
        assert (await client.get("/api/v2/me")).json() == {"name": name, "role": role, "can_sign_out": False}
