"""Waiting for an HTTP response."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack
from urllib.parse import urlsplit

from aioflow.connections import http
from aioflow.connections.http import HttpStatusError, HttpUnreachable, Response
from aioflow.hooks.http import HttpHook
from aioflow.model.host import Host, overridable
from aioflow.model.options import SensorOptions
from aioflow.model.runtime.checks import Check, NotYet, Outage, Watch, frozen
from aioflow.model.runtime.invoke import invoke_with_context
from aioflow.model.sensor import SharedSensor
from aioflow.model.settings.connection import find_connection
from aioflow.model.support.backoff import backoff
from aioflow.model.templates.untrusted import ReturnsContent
from aioflow.secrets import masking as secrets

DEFAULT_CONNECTION = HttpHook.default_conn_name
# Requests to a host are paused after this many failures in a row.
FAILURES_BEFORE_COOLDOWN = 3
LONGEST_COOLDOWN = 30
LONGEST_RETRY_AFTER = 3600
# A larger body is not kept between checks, so it is fetched whole each time.
LARGEST_KEPT_BODY = 2**20


class HttpSensor(ReturnsContent, SharedSensor):
    """Waits until a request succeeds and `response_check`, if given, accepts the response.

    Give `url`, or `http_conn_id` and `endpoint`. `response_error_codes_allowlist` has the codes that mean "not yet":
    404 by default, and "5" covers all 5xx. `extra_options` are those of `HttpHook`.

    Equal requests share one request for each interval, which is conditional where the server allows. A wait never gets
    a response from before it began. After three failures in a row a server gets a rest of up to 30 s, and `Retry-After`
    is honoured for up to an hour.
    """

    template_fields = ("endpoint", "request_params", "headers", "http_conn_id")
    jitter = 0.1

    def __init__(
        self,
        *,
        endpoint: Any = None,
        url: Any = None,
        http_conn_id: str | None = DEFAULT_CONNECTION,
        method: str = "GET",
        request_params: Any = None,
        request_kwargs: Mapping[str, Any] | None = None,
        headers: Any = None,
        response_error_codes_allowlist: Iterable[int | str] | None = None,
        response_check: Callable[..., Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        auth_type: Callable[..., Any] | None = None,
        tcp_keep_alive: bool = True,
        tcp_keep_alive_idle: int = 120,
        tcp_keep_alive_count: int = 20,
        tcp_keep_alive_interval: int = 30,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        super().__init__(**kwargs)
        if (endpoint is None) == (url is None):
            raise self.refusal("needs one address. Give url='https://...', or endpoint= with an http_conn_id.")
        if response_check is not None and not callable(response_check):
            raise self.refusal(f"has response_check={response_check!r}. Give a function of the response.")
        codes: Any = ("404",) if response_error_codes_allowlist is None else response_error_codes_allowlist
        self.endpoint = url if endpoint is None else endpoint
        self.http_conn_id = None if url is not None and http_conn_id == DEFAULT_CONNECTION else http_conn_id
        self.method = method.upper()
        self.request_params = request_params or {}
        self.request_kwargs = request_kwargs or {}
        self.headers = headers or {}
        self.response_error_codes_allowlist = tuple(map(str, [codes] if isinstance(codes, int | str) else codes))
        self.response_check = response_check
        self.extra_options = extra_options or {}
        self.auth_type = auth_type
        self._keep_alive = tcp_keep_alive, tcp_keep_alive_idle, tcp_keep_alive_count, tcp_keep_alive_interval

    def watch(self, context: Any) -> Watch:
        conn_id, endpoint = self.http_conn_id, str(self.endpoint)
        if conn_id == DEFAULT_CONNECTION and "://" in endpoint and find_connection(conn_id) is None:
            conn_id = None
        hook = _hook(self.method, conn_id, self.auth_type, self._keep_alive)
        connection = hook.connection
        arguments = self.request_params or None, self.headers or None, self.extra_options or None, self.request_kwargs
        address = urlsplit(http.url_for(connection, endpoint))
        server = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        check = HttpCheck(
            hook, endpoint, frozen(arguments) if any(arguments) else None, arguments, server, address.path
        )
        if not http.settings_of(connection, self.extra_options)[0].check_response:
            return Watch(check)
        tolerates_outages = self.dag.dialect.sensors_tolerate_outages
        return Watch(check, screen=_screen(self.response_error_codes_allowlist, tolerates_outages))

    @overridable
    async def judge(self, answer: Response, context: Any) -> Any:
        if self.response_check is None:
            return True
        verdict = await invoke_with_context(self.response_check, context, answer)
        return verdict or NotYet(f"HTTP {answer.status_code}, and response_check said no")


@functools.lru_cache(maxsize=1024)
def _hook(method: str, conn_id: str | None, auth_type: Any, keep_alive: tuple[bool, int, int, int]) -> HttpHook:
    return HttpHook(method, conn_id, auth_type, *keep_alive)


@functools.lru_cache(maxsize=256)
def _screen(tolerated: tuple[str, ...], tolerates_outages: bool) -> Callable[[Response], NotYet | None]:
    def screen(response: Response) -> NotYet | None:
        code = response.status_code
        if response.ok:
            return None
        if str(code).startswith(tolerated) or (tolerates_outages and (code == 429 or code >= 500)):
            return _status(code)
        raise HttpStatusError(response)

    return screen


@functools.cache
def _status(code: int) -> NotYet:
    return NotYet(f"HTTP {code}")


@dataclass(slots=True)
class _Cooldown:
    until: float = 0
    failures: int = 0
    reason: str = ""

    def begin(self, now: float, seconds: float, reason: str) -> None:
        self.until, self.reason = max(self.until, now + seconds), reason

    def fail(self, now: float, reason: str) -> None:
        # Requests that were already under way when a pause began do not lengthen it.
        if now >= self.until:
            self.failures += 1
            if self.failures >= FAILURES_BEFORE_COOLDOWN:
                self.begin(now, backoff(self.failures - FAILURES_BEFORE_COOLDOWN, 1, LONGEST_COOLDOWN), reason)


class _Cooldowns(dict[Hashable, _Cooldown]):
    """The servers that are failing or have asked for a pause, for each connection."""


@dataclass(slots=True, unsafe_hash=True)
class HttpCheck(Check):
    """One request. Sensors that differ only in how they judge the response share it."""

    kind = "http"
    concurrency = 32

    hook: HttpHook
    endpoint: str = field(repr=False)
    identity: Hashable = field(repr=False)
    arguments: tuple[Any, Any, Any, Mapping[str, Any]] = field(compare=False, repr=False)
    server: str
    path: str = field(compare=False)
    _kept: Response | None = field(default=None, compare=False, repr=False)
    _cooldown: _Cooldown | None = field(default=None, compare=False, repr=False)

    @property
    def lane(self) -> Hashable:
        return self.server

    @property
    def time_limit(self) -> None:
        """The request has a deadline of its own, which starts when its turn comes."""

    def describe(self, key: None) -> str:
        return secrets.mask(f"{self.hook.method} {self.server}{self.path}")

    async def ask(self, host: Host, keys: Sequence[None]) -> dict[None, Response | NotYet]:
        cooldowns, name, now = host.service(_Cooldowns), (self.server, self.hook.http_conn_id), host.now()
        for cooldown in (cooldowns.get(name), self._cooldown):
            if cooldown is not None and now < cooldown.until:
                return {
                    None: NotYet(cooldown.reason, cooldown.until if cooldown.until - now <= LONGEST_COOLDOWN else None)
                }
        try:
            response = await self._send()
        except HttpUnreachable as error:
            cooldowns.setdefault(name, _Cooldown()).fail(host.now(), f"{self.server} cannot be reached")
            raise Outage(str(error)) from None
        code, now = response.status_code, host.now()
        asked_for = min(response.retry_after or 0, LONGEST_RETRY_AFTER) if "retry-after" in response.headers else 0
        if code == 429:
            cooldown = cooldowns.setdefault(name, _Cooldown())
            cooldown.fail(now, "HTTP 429, so the server is given a rest")
        else:
            if name in cooldowns and now >= cooldowns[name].until:
                del cooldowns[name]
            cooldown = self._cooldown = _Cooldown() if asked_for else None
        if asked_for and cooldown is not None:
            cooldown.begin(now, asked_for, f"HTTP {code}, with Retry-After: {asked_for:g}")
        return {None: response}

    async def _send(self) -> Response:
        data, headers, options, more = self.arguments
        kept = self._kept
        if kept is not None:
            headers = {**_conditions(kept), **(headers or {})}
        response = await self.hook.send(self.endpoint, data, headers, options, **more)
        if kept is not None and response.status_code == 304:
            return kept
        keeps = response.status_code == 200 and self.hook.method == "GET" and len(response.content) <= LARGEST_KEPT_BODY
        self._kept = response if keeps and not response.history and _conditions(response) else None
        return response


def _conditions(response: Response) -> dict[str, str]:
    headers = response.headers
    if "etag" in headers:
        return {"if-none-match": headers["etag"]}
    # A date counts whole seconds, so it says nothing about a change within the second in which it was read.
    if "last-modified" in headers and headers.get("date") not in (None, headers["last-modified"]):
        return {"if-modified-since": headers["last-modified"]}
    return {}
