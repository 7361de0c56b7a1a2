"""Kept-alive HTTP connections, with a cap per host, a deadline and a size cap."""

import asyncio
import ipaddress
import os
import socket
import ssl
import time
import urllib.request
import zlib
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

import httpx

from aioflow.connections.http_response import HttpError, HttpTooLarge, HttpUnreachable, Response, as_requests, describe
from aioflow.connections.http_transport import KEEP_ALIVE_SECONDS, Transport
from aioflow.exceptions import InvalidRequest
from aioflow.model.values.large_text import off_loop_if_large

PER_HOST = 32
MAX_ACTIVE = 512
MAX_IDLE = 128
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE_SECONDS)
# A server may close an idle connection just as a request arrives. These methods can then be sent again.
_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE", "TRACE"})
# The others use a connection only this many seconds after its last answer, which is sooner than servers close one.
_SURELY_OPEN = 1.0

Origin = tuple[str, str, int | None]


@dataclass(frozen=True, slots=True)
class Route:
    """What two requests to one origin must have in common to use the same socket."""

    credential: str
    verify: bool | str
    cert: str | tuple[str, str] | None
    proxy: str | None
    trust_env: bool
    keep_alive: tuple[int, int, int] | None


class HttpPool:
    """Each socket has an httpx transport to itself, which is dropped after any error.

    httpx's own pool takes time quadratic in its size, and loses a slot when a request is cancelled.
    Its client is left out too, since that shares cookies and logs URLs with their passwords.
    """

    def __init__(self) -> None:
        self._per_host = _per_host_setting()
        self._active = asyncio.Semaphore(max(MAX_ACTIVE, self._per_host))
        self._hosts: WeakValueDictionary[Origin, asyncio.Semaphore] = WeakValueDictionary()
        self._idle: OrderedDict[tuple[Origin, Route], list[tuple[httpx.AsyncBaseTransport, float]]] = OrderedDict()
        self._idle_count = 0
        self._tls: dict[object, ssl.SSLContext] = {}
        self._proxies = urllib.request.getproxies_environment()

    async def send(self, request: httpx.Request, route: Route, timeout: float | None, max_bytes: int) -> Response:
        """The deadline starts when the request's turn comes, so a long queue fails nobody."""
        origin = request.url.scheme, request.url.host, request.url.port
        host = self._hosts.get(origin) or self._hosts.setdefault(origin, asyncio.Semaphore(self._per_host))
        async with host, self._active:
            kept, repeatable = self._take((origin, route)), request.method in _IDEMPOTENT
            if kept and not repeatable and time.monotonic() - kept[1] > _SURELY_OPEN:
                await kept[0].aclose()
                kept = None
            transport = kept[0] if kept else self._open(request.url, route)
            try:
                response = await _exchange(transport, request, timeout, max_bytes, resend=repeatable and bool(kept))
            except BaseException:
                await transport.aclose()
                raise
            self._idle.setdefault((origin, route), []).append((transport, time.monotonic()))
            self._idle.move_to_end((origin, route))
            self._idle_count += 1
        await self._trim(max(MAX_IDLE, self._per_host))
        return response

    async def aclose(self) -> None:
        await self._trim(0)

    def _take(self, key: tuple[Origin, Route]) -> tuple[httpx.AsyncBaseTransport, float] | None:
        """The connection that was used last, and when."""
        idle = self._idle.get(key)
        if idle is None:
            return None
        if len(idle) == 1:
            del self._idle[key]
        self._idle_count -= 1
        return idle.pop()

    async def _trim(self, size: int) -> None:
        while self._idle_count > size and (oldest := self._take(next(iter(self._idle)))):
            await oldest[0].aclose()

    def _open(self, url: httpx.URL, route: Route) -> httpx.AsyncBaseTransport:
        key = (route.verify, route.cert, route.trust_env) if url.scheme == "https" else None
        if key not in self._tls:
            # Loading certificates takes tens of milliseconds, so it is done once, and only for HTTPS.
            self._tls[key] = _tls_context(route) if key else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        proxy = route.proxy or (self._proxy_from_environment(url) if route.trust_env else None)
        if not proxy:
            return Transport(self._tls[key], _socket_options(route))
        if "://" not in proxy:
            proxy = f"http://{proxy}"
        return httpx.AsyncHTTPTransport(
            verify=self._tls[key], limits=_ONE_CONNECTION, proxy=proxy, socket_options=_socket_options(route)
        )

    def _proxy_from_environment(self, url: httpx.URL) -> str | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        return proxy if proxy and not self._is_direct(url) else None

    def _is_direct(self, url: httpx.URL) -> bool:
        try:
            address = ipaddress.ip_address(url.host)
        except ValueError:
            if url.host == "localhost":
                return True
        else:
            if address.is_loopback:
                return True
            # The standard library knows names and single addresses there, but no ranges.
            for entry in self._proxies.get("no", "").split(","):
                with suppress(ValueError):
                    if address in ipaddress.ip_network(entry.strip(), strict=False):
                        return True
        return bool(urllib.request.proxy_bypass(url.netloc.decode()))


def _per_host_setting() -> int:
    value = os.environ.get("AIOFLOW_HTTP_PER_HOST", str(PER_HOST))
    if not value.strip().isdecimal() or int(value) < 1:
        raise InvalidRequest(f"AIOFLOW_HTTP_PER_HOST is {value!r}. Set it to a whole number above 0.")
    return int(value)


def _socket_options(route: Route) -> list[tuple[int, int, int]]:
    if route.keep_alive is None:
        return []
    names = ("TCP_KEEPIDLE", "TCP_KEEPCNT", "TCP_KEEPINTVL")
    timing = zip(names, route.keep_alive, strict=True)
    return [
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        *((socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in timing if hasattr(socket, name)),
    ]


def _tls_context(route: Route) -> ssl.SSLContext:
    verify = route.verify
    if verify is True and route.trust_env:
        verify = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or True
    try:
        if isinstance(verify, bool):
            context = httpx.create_ssl_context(verify=verify, trust_env=route.trust_env)
        elif os.path.isdir(verify):
            context = ssl.create_default_context(capath=verify)
        else:
            context = ssl.create_default_context(cafile=verify)
        if route.cert:
            context.load_cert_chain(*((route.cert, None) if isinstance(route.cert, str) else route.cert))
    except OSError as error:
        raise InvalidRequest(f"Cannot load verify={verify!r} or cert={route.cert!r}: {error}") from None
    context.set_alpn_protocols(["http/1.1"])
    return context


async def _exchange(
    transport: httpx.AsyncBaseTransport, request: httpx.Request, timeout: float | None, max_bytes: int, resend: bool
) -> Response:
    started = time.monotonic()
    try:
        async with asyncio.timeout(timeout):
            try:
                raw = await transport.handle_async_request(request)
            except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, ssl.SSLError):
                if not resend:
                    raise
                # The transport has dropped that connection, and opens another.
                raw = await transport.handle_async_request(request)
            raw.request = request
            content = await _read_body(raw, max_bytes)
    except TimeoutError:
        late = as_requests(HttpUnreachable, "Timeout")
        raise late(f"{describe(request)} was not answered in full within {timeout} s.") from None
    except httpx.LocalProtocolError:
        # Its message repeats the header, which may be a credential.
        raise HttpError(f"{describe(request)} was not sent: a header holds a line break or is malformed.") from None
    except (httpx.TransportError, ssl.SSLError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            untrusted = as_requests(HttpError, "SSLError")
            raise untrusted(f"{describe(request)} failed: {error}. Set `verify` to its CA's certificate.") from None
        unreachable = as_requests(HttpUnreachable, "ConnectionError")
        raise unreachable(f"{describe(request)} failed: {type(error).__name__}: {error}") from None
    except zlib.error as error:
        raise HttpError(f"{describe(request)} sent a body that cannot be decompressed: {error}") from None
    return Response(raw, content, time.monotonic() - started)


async def _read_body(raw: httpx.Response, max_bytes: int) -> bytes:
    body = bytearray()
    assert isinstance(raw.stream, httpx.AsyncByteStream)
    async for chunk in raw.stream:
        body += chunk
        _check_size(raw, body, max_bytes)
    await raw.stream.aclose()
    for coding in reversed(raw.headers.get("content-encoding", "").lower().split(",")) if body else ():
        if (coding := coding.strip()) in ("br", "zstd"):
            raise HttpError(f"{describe(raw.request)} sent {coding} data. Leave out the Accept-Encoding header.")
        if coding in ("gzip", "x-gzip", "deflate"):
            body = await off_loop_if_large(len(body), _inflate, raw, body, coding, max_bytes)
    return bytes(body)


def _inflate(raw: httpx.Response, data: bytearray, coding: str, max_bytes: int) -> bytearray:
    """httpx inflates a whole chunk at once, which a small body can turn into hundreds of megabytes."""
    # Some servers send deflate without its header, whose first byte ends in 8, or gzip's in 15.
    is_bare = coding == "deflate" and data and data[0] & 15 not in (8, 15)
    body, at = bytearray(), 0
    # A gzip body may be several files, end to end. Anything else that follows is padding.
    while not at or data.startswith(b"\x1f\x8b", at):
        inflater = zlib.decompressobj(-zlib.MAX_WBITS if is_bare else zlib.MAX_WBITS | 32)
        while not inflater.eof:
            if not (piece := data[at : at + 2**16]):
                raise zlib.error("it is cut short")
            body += inflater.decompress(piece, max_bytes + 1 - len(body))
            _check_size(raw, body, max_bytes)
            at += len(piece) - len(inflater.unused_data)
    return body


def _check_size(raw: httpx.Response, body: bytearray, max_bytes: int) -> None:
    if len(body) > max_bytes:
        raise HttpTooLarge(f"{describe(raw.request)} sent over {max_bytes:,} bytes. Raise `max_bytes`.")
