"""HTTP requests on the engine's pool, set up from a connection."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from json import dumps
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urljoin, urlsplit

from aioflow.connections.http_response import (
    HttpError,
    HttpStatusError,
    HttpTooLarge,
    HttpUnreachable,
    Response,
    as_requests,
    describe,
)
from aioflow.connections.services import flag, service
from aioflow.exceptions import InvalidRequest
from aioflow.model.settings.connection import Connection
from aioflow.secrets import masking as secrets

if TYPE_CHECKING:
    import httpx

    from aioflow.connections.http_pool import HttpPool

__all__ = ["HttpError", "HttpStatusError", "HttpTooLarge", "HttpUnreachable", "Response", "request", "url_for"]

_ALIASES = {"proxies": "proxy", "verify_ssl": "verify"}
_DEFAULT_HEADERS = {"accept": "*/*", "accept-encoding": "gzip", "user-agent": "aioflow"}
_BODY_HEADERS = ("content-type", "content-length")


@dataclass(frozen=True, slots=True)
class Options:
    """What a connection's extra and a call's `extra_options` can set. The call wins."""

    timeout: float | None = 60
    max_bytes: int = 64 * 2**20
    allow_redirects: bool = True
    max_redirects: int = 30
    verify: bool | str = True
    cert: str | tuple[str, str] | None = None
    proxy: str | Mapping[str, str] | None = None
    trust_env: bool = True
    keep_alive: tuple[int, int, int] | None = None
    """TCP keep-alive probes: seconds before the first, how many, and seconds between them."""
    check_response: bool = True
    stream: bool = False
    """Accepted because `iter_content` works either way. The body is still read whole, up to `max_bytes`."""


_DEFAULTS = Options()
_OPTION_NAMES = {field.name for field in fields(Options)} | _ALIASES.keys()


def settings_of(connection: Connection | None, given: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options, and the headers: every extra of the connection that is not an option."""
    if unknown := given.keys() - _OPTION_NAMES:
        raise InvalidRequest(f"{min(unknown)!r} is not an HTTP option. Use {', '.join(sorted(_OPTION_NAMES))}.")
    headers = connection.extra_dejson if connection is not None and connection.extra else {}
    stored = {name: headers.pop(name) for name in _OPTION_NAMES & headers.keys()}
    chosen = {}
    for name, value in (*stored.items(), *given.items()):
        if value is not None or name == "timeout":
            chosen[_ALIASES.get(name, name)] = _read_option(name, value)
    return replace(_DEFAULTS, **chosen) if chosen else _DEFAULTS, headers


def _read_option(name: str, value: Any) -> Any:
    try:
        if name == "timeout" and value is not None:
            # `requests` takes a pair: the time to connect and the time to read.
            parts = value if isinstance(value, list | tuple) else [value]
            return None if None in parts else sum(map(float, parts))
        if name in ("max_bytes", "max_redirects"):
            return int(value)
    except (TypeError, ValueError):
        raise InvalidRequest(f"The HTTP option {name} must be a number, not {value!r}.") from None
    return tuple(value) if isinstance(value, list) else flag(value)


def url_for(connection: Connection | None, endpoint: str | None) -> str:
    """An endpoint is a path under the connection's address, or a full URL on its host."""
    endpoint = endpoint or ""
    if connection is None or not connection.host:
        return endpoint
    host = connection.host
    if "://" not in host:
        scheme, path = connection.conn_type if connection.conn_type == "https" else "http", connection.schema
        if path and path.lower() in ("http", "https"):
            scheme, path = path.lower(), None
        host = f"{scheme}://{f'[{host}]' if host.count(':') > 1 and host[0] != '[' else host}"
    else:
        path = None if (connection.schema or "").lower() in ("http", "https") else connection.schema
    base = urlsplit(f"{host.rstrip('/')}/{path}" if path else host)
    if connection.port and base.port is None:
        base = base._replace(netloc=f"{base.netloc}:{connection.port}")
    if not endpoint.lower().startswith(("http://", "https://")):
        return f"{base.geturl().rstrip('/')}/{endpoint.removeprefix('/')}" if endpoint else base.geturl()
    if _address(endpoint) != _address(base.geturl()):
        raise InvalidRequest(
            f"The endpoint is a URL on another server than that of the connection {connection.conn_id!r}, "
            "whose credentials stay with its own. Give a path, or use http_conn_id=None."
        )
    return endpoint


def _address(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


async def request(
    method: str,
    url: str | None,
    *,
    connection: Connection | None = None,
    params: Any = None,
    headers: Mapping[str, Any] | None = None,
    data: Any = None,
    json: Any = None,
    files: Any = None,
    cookies: Mapping[str, str] | None = None,
    auth: Any = None,
    **options: Any,
) -> Response:
    """Send a request, whatever status comes back. `options` are the fields of `Options`.

    `auth` is a (login, password) pair, an `httpx.Auth`, or a callable that changes a request's headers.
    """
    import httpx

    from aioflow.connections.http_pool import HttpPool

    settings, stored_headers = settings_of(connection, options)
    target = _parse_url(url_for(connection, url), params)
    if target.userinfo:
        secrets.register(target.password)
        auth, target = auth or (target.username, target.password), target.copy_with(userinfo=b"")
    if auth is None and connection is not None and connection.login:
        auth = (connection.login, connection.password or "")
    sent: dict[str, Any] = dict(_DEFAULT_HEADERS)
    if isinstance(auth, tuple):
        sent["authorization"] = "Basic " + base64.b64encode(":".join(auth).encode()).decode()
        auth = None
    sent.update((name.lower(), value) for name, value in (*stored_headers.items(), *(headers or {}).items()))
    if isinstance(data, list | tuple) or (isinstance(data, Mapping) and not files):
        data = _form(data) or None
        if data:
            sent.setdefault("content-type", "application/x-www-form-urlencoded")
    if json is not None and not (data or files):
        # Spelt as `json.dumps` spells it by default, since callers sign that text.
        data, json = dumps(json, allow_nan=False), None
        sent.setdefault("content-type", "application/json")
    body = {"data" if isinstance(data, Mapping) else "content": data}
    encoded = {name.encode(): _header_value(value) for name, value in sent.items() if value is not None}
    first = httpx.Request(method, target, headers=encoded, json=json, files=files, cookies=dict(cookies or {}), **body)
    first.read()
    credential = "" if connection is None else f"{connection.login}:{connection.password}:{connection.extra}"
    async with service(HttpPool) as pool:
        if isinstance(auth, httpx.Auth):
            return await _authenticate(pool, first, auth, credential, settings)
        return await _follow(pool, first if auth is None else _apply(auth, first), credential, settings)


def _apply(auth: Any, first: "httpx.Request") -> "httpx.Request":
    try:
        auth(first)
    except AttributeError as error:
        raise InvalidRequest(
            f"{type(auth).__name__} needs more of `requests` than a request's headers ({error}). "
            "Use an httpx.Auth, such as httpx.DigestAuth, or the session from HttpHook.get_conn()."
        ) from None
    return first


def _header_value(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()


def _form(values: Any) -> str:
    pairs = values.items() if isinstance(values, Mapping) else values
    return urlencode([(name, value) for name, value in pairs if value is not None], doseq=True)


def _parse_url(url: str, params: Any = None) -> "httpx.URL":
    import httpx

    # httpx's own `params=` would replace the query that the URL has.
    if query := params and (params if isinstance(params, str) else _form(params)):
        url = url.partition("#")[0]
        url += ("&" if "?" in url else "?") + query
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InvalidRequest(secrets.mask(f"The URL cannot be used: {error}")) from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidRequest(
            f"{secrets.mask(url.partition('?')[0])!r} is not an http:// or https:// URL. "
            "Give a full URL, or a connection that has a host."
        )
    return parsed


async def _authenticate(
    pool: "HttpPool", first: "httpx.Request", auth: "httpx.Auth", credential: str, settings: Options
) -> Response:
    import httpx

    flow = auth.async_auth_flow(first)
    step = await anext(flow)
    while True:
        response = await _follow(pool, step, credential, settings)
        plain = [(name, value) for name, value in response.headers.raw if name.lower() != b"content-encoding"]
        reply = httpx.Response(response.status_code, headers=plain, content=response.content, request=step)
        try:
            step = await flow.asend(reply)
        except StopAsyncIteration:
            return response


async def _follow(pool: "HttpPool", step: "httpx.Request", credential: str, settings: Options) -> Response:
    from aioflow.connections.http_pool import Route

    history: list[Response] = []
    timeout = settings.timeout
    while True:
        proxy = settings.proxy
        if isinstance(proxy, Mapping):
            proxy = proxy.get(step.url.scheme) or proxy.get("all")
        route = Route(credential, settings.verify, settings.cert, proxy, settings.trust_env, settings.keep_alive)
        response = await pool.send(step, route, timeout, settings.max_bytes)
        if not (settings.allow_redirects and response.is_redirect):
            response.history = history
            return response
        if len(history) == settings.max_redirects:
            endless = as_requests(HttpError, "TooManyRedirects")
            raise endless(f"{describe(step)} was still redirecting after {len(history)} redirects.")
        if timeout is not None:
            timeout = round(timeout - response.elapsed.total_seconds(), 3)
        step = _redirected(response)
        response.content = b""
        history.append(response)


def _redirected(response: Response) -> "httpx.Request":
    import httpx

    before = response.request
    try:
        url = _parse_url(urljoin(response.url, response.headers["location"]))
        old, new = _address(response.url), _address(str(url))
    except (ValueError, InvalidRequest) as error:
        raise HttpError(f"{describe(before)} redirected to an address that cannot be used: {error}") from None
    # Any header may be a credential, so another server gets none of the caller's.
    trusted = old == new or (old, new) == (("http", url.host, 80), ("https", url.host, 443))
    kept = set(before.headers) - {"host"} if trusted else {*_DEFAULT_HEADERS, *_BODY_HEADERS}
    method, content = before.method, before.content
    if (response.status_code == 303 and method != "HEAD") or (response.status_code < 303 and method == "POST"):
        method, content, kept = "GET", b"", kept - set(_BODY_HEADERS)
    headers = httpx.Headers([(name, value) for name, value in before.headers.raw if name.decode().lower() in kept])
    if trusted and response.cookies:
        jar = dict(pair.strip().partition("=")[::2] for pair in headers.get("cookie", "").split(";") if pair)
        jar.update((cookie.name, cookie.value) for cookie in response.cookies.jar)
        # Each goes back in the bytes that it came in.
        headers.encoding = response.headers.encoding if headers.encoding == "ascii" else headers.encoding
        headers["cookie"] = "; ".join(name if value is None else f"{name}={value}" for name, value in jar.items())
    return httpx.Request(method, url, headers=headers, content=content)
