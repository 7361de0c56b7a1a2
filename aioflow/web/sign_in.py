"""Finding out who sends a request: by a token or a browser's session, or by the host's own function."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import isawaitable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from aioflow.engine.api import front_ends
from aioflow.engine.api.access import TOKEN_PREFIX, digest_of
from aioflow.engine.api.engine import Engine
from aioflow.exceptions import EngineStopped, InvalidRequest, StoreError
from aioflow.model.support.access import Actor, Role

Authenticate = Callable[[Request], Any]

COOKIE_SECONDS = 30 * 86400
CODE_SECONDS = 15 * 60
STATIC = Path(__file__).with_name("static")

# No named token can have this name, since it holds a space.
_OWNER = Actor("access token", Role.ADMIN, "token")
_UNNAMED = "unnamed user"
_WRONG_TOKEN = "That is not the token."


class Caller(NamedTuple):
    actor: Actor
    user: Mapping[str, Any] | None = None
    """The `id` and `name` under which they answer requests for input, if they have those."""
    digest: str = ""
    """Of their named token."""
    session: str = ""
    """The id of their browser's session."""


class Login:
    """The host's function decides."""

    def __init__(self, authenticate: Authenticate, default_role: Role) -> None:
        self._authenticate = authenticate
        self._default_role = default_role

    async def identify(self, request: Request, path: str) -> Caller | Response:
        # With no body, which is left to the route.
        verdict = self._authenticate(Request(request.scope))
        if isawaitable(verdict):
            verdict = await verdict
        if isinstance(verdict, Response):
            return verdict
        if not verdict:
            raise HTTPException(401, "Sign in first.")
        if not isinstance(verdict, Mapping):
            # It may be a session's secret, so it is not recorded as a name.
            return Caller(Actor(_UNNAMED, self._role_of_bare(verdict), "login"))
        # A dict may be the host's own record of a user, with a role that means nothing here.
        role = _role_in(verdict.get("role")) or self._default_role
        named = "id" in verdict and "name" in verdict
        name = verdict["id"] if named else verdict.get("name")
        actor = Actor(_UNNAMED if name is None else str(name), role, "login")
        return Caller(actor, {"id": verdict["id"], "name": verdict["name"]} if named else None)

    async def still_knows(self, caller: Caller) -> bool:
        return True

    def _role_of_bare(self, verdict: object) -> Role:
        if isinstance(verdict, Role):
            return verdict
        # Plain text may be a user's name, and one who is called "admin" must gain nothing by that.
        role = _role_in(verdict)
        return role if role and self._default_role.includes(role) else self._default_role


class Token:
    """The app's access token, and the store's named ones. Programs send one as a bearer token.

    A browser trades one, or a sign-in code, for a cookie on the front page. The cookie is signed, so signing in
    writes nothing. It names its token, which is looked up at each request, so it ends when that does.
    """

    def __init__(self, token: str, engine: Engine) -> None:
        if not token.strip():
            raise InvalidRequest("The access token is empty. Give a long random text, such as secrets.token_urlsafe().")
        self._token = token.encode()
        self._engine = engine
        # Cookies are shared by all the ports of a host, so each token has a name of its own.
        self._cookie_name = f"aioflow-{self._sign('name')[:8]}"
        self._code, self._code_expires = "", 0.0

    def new_code(self) -> str:
        """For a link, which histories and logs keep. It signs in one browser, and soon expires."""
        self._code, self._code_expires = secrets.token_urlsafe(24), time.time() + CODE_SECONDS
        return self._code

    async def holder_of(self, text: str) -> Caller | None:
        if _same(text, self._token):
            return Caller(_OWNER)
        return await self._look_up(digest_of(text), "") if text.startswith(TOKEN_PREFIX) else None

    async def identify(self, request: Request, path: str) -> Caller | Response:
        if path == "/" and request.method == "POST":
            form = dict(parse_qsl((await request.body()).decode(errors="replace")))
            return self._sign_in(request, await self.holder_of(form.get("token", "").strip()), _WRONG_TOKEN)
        on_front_page = path == "/" and request.method == "GET"
        if on_front_page and (query := request.query_params).keys() & {"token", "code"}:
            # A server writes its access log from this, once the reply begins.
            request.scope["query_string"] = b""
            if "token" in query:
                return self._sign_in(request, await self.holder_of(query["token"].strip()), _WRONG_TOKEN)
            caller = Caller(_OWNER) if self._spend(query["code"]) else await self._of_cookie(request)
            return self._sign_in(request, caller, "That link is used or has expired.")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        if caller := await (self.holder_of(bearer.strip()) if is_bearer else self._of_cookie(request)):
            return caller
        if on_front_page and not is_bearer:
            return _sign_in_page("")
        advice = "Send an access token that has not been revoked or expired, as in `Authorization: Bearer TOKEN`."
        raise HTTPException(401, advice, {"www-authenticate": "Bearer"})

    async def still_knows(self, caller: Caller) -> bool:
        try:
            return await self._look_up(caller.digest, caller.session) is not None
        except (EngineStopped, StoreError):
            return False

    async def _of_cookie(self, request: Request) -> Caller | None:
        signed, _, signature = request.cookies.get(self._cookie_name, "").rpartition(".")
        if not signed.isascii() or not _same(signature, self._sign(f"session {signed}").encode()):
            return None
        digest, session, expires = signed.split(".")
        return await self._look_up(digest, session) if time.time() < int(expires) else None

    async def _look_up(self, digest: str, session: str) -> Caller | None:
        # While the engine is stopped, a session opens only the pages' own files.
        with suppress(EngineStopped):
            if session and await front_ends.has_signed_out(self._engine, session):
                return None
        if not digest:
            return Caller(_OWNER, session=session)
        if (actor := await front_ends.token_holder(self._engine, digest)) is None:
            return None
        return Caller(actor, {"id": actor.name, "name": actor.name}, digest, session)

    def _spend(self, code: str) -> bool:
        if time.time() >= self._code_expires or not _same(code, self._code.encode()):
            return False
        self._code_expires = 0.0
        return True

    def _sign_in(self, request: Request, caller: Caller | None, problem: str) -> Response:
        if caller is None:
            return _sign_in_page(problem)
        response = RedirectResponse("./", 303)
        # One that is signed in already keeps its session, or it could make others that outlast its sign-out.
        if not caller.session:
            signed = f"{caller.digest}.{secrets.token_hex(16)}.{int(time.time()) + COOKIE_SECONDS}"
            cookie, secure = f"{signed}.{self._sign(f'session {signed}')}", request.scope["scheme"] == "https"
            # With no path given, the browser keeps it to the prefix that it sees, whatever proxy is between.
            response.set_cookie(self._cookie_name, cookie, COOKIE_SECONDS, path=None, secure=secure, httponly=True)
        return response

    def _sign(self, text: str) -> str:
        return hmac.new(self._token, text.encode(), hashlib.sha256).hexdigest()


def _role_in(value: object) -> Role | None:
    return next((role for role in Role if isinstance(value, str) and value.lower() == role), None)


def _same(text: str, secret: bytes) -> bool:
    return hmac.compare_digest(text.encode(errors="replace"), secret)


def _sign_in_page(problem: str) -> Response:
    page = (STATIC / "sign-in.html").read_text("utf-8").replace("<!-- problem -->", problem)
    return HTMLResponse(page, 401, {"www-authenticate": "Bearer"})
