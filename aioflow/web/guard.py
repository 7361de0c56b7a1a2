"""What every request passes first: the Host and cross-site checks, authentication, roles and the limit on bodies."""

import asyncio
import ipaddress
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.front_ends import record_refusal
from aioflow.exceptions import AirflowException, EngineStopped, NotAllowed, StoreError
from aioflow.model.support.access import Actor, acting
from aioflow.secrets.masking import mask
from aioflow.web.roles import OPEN_PATHS, role_for
from aioflow.web.sign_in import Caller, Login, Token

MAX_BODY_BYTES = 2**20
# Stands for an encoded slash while the path is routed. No id can hold it, since ids are printable.
SLASH = "\x1f"

# Seconds for which a refusal waits for a leader to record it.
_RECORDING = 2.0
# Where a request's scope holds its `Caller`.
_CALLER = "aioflow.caller"
_READS = ("GET", "HEAD", "OPTIONS")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class _AccessEnded(Exception):
    """A reply was still streaming when its caller's token or session ended."""


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope[_CALLER]
    return caller


class Guard:
    def __init__(self, app: ASGIApp, engine: Engine, people: Login | Token, allowed_hosts: Collection[str]) -> None:
        self.app = app
        self.engine = engine
        self.people = people
        self.allowed_hosts = ["localhost", *(host.lower() for host in allowed_hosts)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if scope["path"].endswith("/static/icon.svg"):
                    # Chromium asks for it again at each change of the address.
                    headers["cache-control"] = "private, max-age=86400"
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            verdict = await self._check(Request(scope, receive_within_limit))
        except ClientDisconnect:
            return None
        except HTTPException as error:
            verdict = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        except (NotAllowed, EngineStopped, StoreError) as error:
            verdict = JSONResponse({"detail": mask(str(error))}, 403 if isinstance(error, NotAllowed) else 503)
        raw_path = (scope.get("raw_path") or b"").decode("latin-1").partition("?")[0].replace("%2f", "%2F")
        if "%2F" in raw_path:
            scope = {**scope, "path": unquote(raw_path.replace("%2F", SLASH))}
        if isinstance(verdict, Caller):
            await self._serve(verdict, scope, receive_within_limit, send_with_headers)
        else:
            await (verdict or self.app)(scope, receive_within_limit, send_with_headers)

    async def _serve(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_while_known(message: Message) -> None:
            if message.get("more_body") and not await self.people.still_knows(caller):
                raise _AccessEnded
            await send(message)

        scope[_CALLER] = caller
        try:
            with acting(caller.actor):
                await self.app(scope, receive, send_while_known)
        except* _AccessEnded:
            await send({"type": "http.response.body"})

    async def _check(self, request: Request) -> Caller | Response | None:
        """Who may go on, or what to answer instead. None for an address that is open to all."""
        headers = request.headers
        self._check_host(headers.get("host", ""))
        if request.method not in _READS and _is_cross_site(request):
            raise HTTPException(403, "A page of another site may not make changes here.")
        if headers.get("content-length", "").isdecimal():
            _check_size(float(headers["content-length"]))
        if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
            raise HTTPException(400, "The address holds a NUL character, which no name does.")
        if (path := _own_path(request.scope)) in OPEN_PATHS:
            return None
        verdict = await self.people.identify(request, path)
        if isinstance(verdict, Caller):
            await self._authorise(verdict.actor, request.method, path)
        return verdict

    async def _authorise(self, actor: Actor, method: str, path: str) -> None:
        try:
            actor.require(role_for(method, path))
        except NotAllowed:
            # An open page repeats its reads, and would fill the trail with those.
            if method not in _READS:
                with suppress(AirflowException, TimeoutError), acting(actor):
                    async with asyncio.timeout(_RECORDING):
                        await record_refusal(self.engine, f"{method} {path}")
            raise

    def _check_host(self, header: str) -> None:
        """A page that rebinds its own name to this address still sends that name. An IP address cannot be rebound."""
        name = ""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            ipaddress.ip_address(name)
        except ValueError:
            if not any(fnmatchcase(name, pattern) for pattern in self.allowed_hosts):
                raise HTTPException(
                    400, f"This server does not answer to {header!r:.80}. Name that host in base_url or allowed_hosts."
                ) from None


def _is_cross_site(request: Request) -> bool:
    """Browsers say where a request comes from, and pages cannot change that. Other programs say nothing."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != request.headers.get("host", "").lower()


def _check_size(size: float) -> None:
    if size > MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES >> 20} MB"
        raise HTTPException(
            413, f"The body is over the limit of {limit}. Put the data elsewhere, and pass its address."
        )


def _own_path(scope: Scope) -> str:
    """The path as the router will see it, without the prefix that the app is mounted under."""
    path: str = scope["path"]
    rest = path.removeprefix(scope.get("root_path", ""))
    return rest if rest[:1] in ("", "/") else path
