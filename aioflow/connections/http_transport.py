"""One HTTP/1.1 connection, as a transport for httpx. httpx's own takes most of the time of a small request.

It accepts and refuses what httpx's does, and raises the same errors. It knows no proxies, and sets no timeouts.
"""

import asyncio
import re
import socket
import ssl
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohappyeyeballs
import httpx

KEEP_ALIVE_SECONDS = 90
_LONGEST_HEAD = 100 * 1024
_TOKEN = rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+"
_REQUEST_LINE = re.compile(_TOKEN + rb" [!-~]+ HTTP/1\.1")
_SENT_FIELD = re.compile(_TOKEN + rb":\0(?:[^\0\s](?:[^\0\r\n\v\f]*[^\0\s])?)?")
_STATUS_LINE = re.compile(rb"(HTTP/[0-9]\.[0-9]) ([1-9][0-9]{2})(?: ([^\0\r\v\f]*))?\r?")
_FIELD = re.compile(rb"(%s):([^\0\r\v\f]*)\r?" % _TOKEN)
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,20})(?:;[^\n]*)?[ \t]*\r\n")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_BLANK_LINE, _LINE_END = re.compile(rb"(?:^|\n)\r?\n"), re.compile(rb"\n")
_CHUNKED, _UNTIL_CLOSED = -1, -2

Fields = list[tuple[bytes, bytes]]


class _Socket(asyncio.Protocol):
    """Its reader takes what has come at each turn of the loop, so reading never needs to pause."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.received = bytearray()
        self.idle_since: float | None = None
        self.closed = False
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self.idle_since is not None:
            # It answers nothing that was asked, and must not be taken for the next answer.
            self.close()
        self.received += data
        self._wake()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed, self._error = True, self._error or error
        self._wake()

    def close(self) -> None:
        self.closed = True
        self.transport.abort()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def receive(self) -> bool:
        """Wait for more. False if the server has closed the connection."""
        if self._error is not None:
            raise httpx.ReadError(str(self._error))
        if self.closed:
            return False
        self._reader = asyncio.get_running_loop().create_future()
        await self._reader
        return True

    async def read_through(self, end: re.Pattern[bytes]) -> bytes:
        while (found := end.search(self.received, 0, _LONGEST_HEAD)) is None:
            if len(self.received) > _LONGEST_HEAD:
                raise httpx.RemoteProtocolError("The server's headers are too long.")
            if not await self.receive():
                raise httpx.RemoteProtocolError("The server closed the connection before it had answered in full.")
        return self.take(found.end())

    def take(self, size: int) -> bytes:
        data = bytes(self.received[:size])
        del self.received[:size]
        return data


class _Body(httpx.AsyncByteStream):
    def __init__(self, source: _Socket, length: int, keeps_alive: bool) -> None:
        self._source = source
        self._length = length
        self._keeps_alive = keeps_alive

    async def __aiter__(self) -> AsyncIterator[bytes]:
        source, length = self._source, self._length
        while length == _UNTIL_CLOSED and (source.received or await source.receive()):
            yield source.take(len(source.received))
        left = await self._chunk_size() if length == _CHUNKED else length
        while left > 0:
            if not source.received and not await source.receive():
                raise httpx.RemoteProtocolError("The server closed the connection before the end of the body.")
            left -= len(data := source.take(left))
            yield data
            if not left and length == _CHUNKED:
                if await source.read_through(_LINE_END) != b"\r\n":
                    raise httpx.RemoteProtocolError("A chunk of the body is longer than it said.")
                left = await self._chunk_size()
        if length == _CHUNKED:
            await source.read_through(_BLANK_LINE)
        if self._keeps_alive and not (source.closed or source.received or source.transport.get_write_buffer_size()):
            source.idle_since = time.monotonic()
        else:
            source.close()

    async def _chunk_size(self) -> int:
        if (found := _CHUNK_SIZE.fullmatch(await self._source.read_through(_LINE_END))) is None:
            raise httpx.RemoteProtocolError("A chunk of the body has no size.")
        return int(found[1], 16)


class Transport(httpx.AsyncBaseTransport):
    """For one origin, and one request at a time. It connects again unless the last answer was read to its end."""

    def __init__(self, tls: ssl.SSLContext, socket_options: Sequence[tuple[int, int, int]] = ()) -> None:
        self._tls = tls
        self._socket_options = socket_options
        self._socket: _Socket | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        message, keeps_alive = _message(request)
        kept = self._socket
        if (
            kept is None
            or kept.closed
            or not kept.idle_since
            or time.monotonic() - kept.idle_since > KEEP_ALIVE_SECONDS
        ):
            await self.aclose()
            kept = await self._connect(request.url)
        kept.idle_since = None
        if not kept.closed:
            kept.transport.write(message)
        status = 100
        while status < 200 and status != 101:
            version, status, reason, fields = _parse_head(await kept.read_through(_BLANK_LINE))
        length, stays_open = _framing(fields, httpx.RemoteProtocolError)
        if request.method == "HEAD" or status in (101, 204, 304):
            length = 0
        body = _Body(kept, length, keeps_alive and stays_open and version >= b"HTTP/1.1" and status != 101)
        extensions = {"http_version": version, "reason_phrase": reason}
        return httpx.Response(status, headers=fields, stream=body, extensions=extensions)

    async def aclose(self) -> None:
        kept, self._socket = self._socket, None
        if kept is not None:
            kept.close()
            # The socket is closed in the loop's next turn.
            await asyncio.sleep(0)

    async def _connect(self, url: httpx.URL) -> _Socket:
        loop, host, is_secure = asyncio.get_running_loop(), url.raw_host.decode(), url.scheme == "https"
        address = host, url.port or (443 if is_secure else 80)
        try:
            try:
                found: Any = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
            except socket.gaierror:
                found = await loop.getaddrinfo(*address, type=socket.SOCK_STREAM)
            connected = await aiohappyeyeballs.start_connection(found, happy_eyeballs_delay=0.25)
            try:
                for option in self._socket_options:
                    connected.setsockopt(*option)
            except OSError:
                connected.close()
                raise
            # Kept before the handshake, so that `aclose` ends a connection on which that fails.
            _, kept = await loop.create_connection(_Socket, sock=connected)
            self._socket = kept
            if is_secure:
                if kept.closed or kept.received:
                    # What came in the clear must never pass for the answer.
                    raise ConnectionError("The server does not speak TLS.")
                secured: Any = await loop.start_tls(kept.transport, kept, self._tls, server_hostname=host)
                kept.transport = secured
            return kept
        except (OSError, UnicodeError, OverflowError) as error:
            raise httpx.ConnectError(str(error) or type(error).__name__) from error


def _message(request: httpx.Request) -> tuple[bytes, bool]:
    """With whether it leaves the connection open. The request has been read."""
    line, fields = b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path), request.headers.raw
    if not (_REQUEST_LINE.fullmatch(line) and all(map(_SENT_FIELD.fullmatch, map(b":\0".join, fields)))):
        raise httpx.LocalProtocolError("The method, the path or a header is malformed.")
    (length, keeps_alive), body = _framing(fields, httpx.LocalProtocolError), request.content
    if length == _CHUNKED:
        body = (body and b"%x\r\n%s\r\n" % (len(body), body)) + b"0\r\n\r\n"
    elif len(body) != max(length, 0):
        raise httpx.LocalProtocolError("The body is not as long as its Content-Length says.")
    return b"\r\n".join([line, *map(b": ".join, fields), b"", body]), keeps_alive


def _parse_head(head: bytes) -> tuple[bytes, int, bytes, Fields]:
    if b"\n " in head or b"\n\t" in head:
        head = _FOLD.sub(b" ", head)
    first, *lines = head.split(b"\n")[:-2] or [b""]
    status, found = _STATUS_LINE.fullmatch(first), list(map(_FIELD.fullmatch, lines))
    fields = [(field[1], field[2].strip()) for field in found if field]
    if status is None or len(fields) < len(lines):
        raise httpx.RemoteProtocolError("The server's status line or one of its headers is malformed.")
    return status[1], int(status[2]), status[3] or b"", fields


def _framing(fields: Fields, error: type[httpx.ProtocolError]) -> tuple[int, bool]:
    """The body's length, and whether the connection stays open."""
    lengths, is_chunked, stays_open = set[bytes](), False, True
    for name, value in fields:
        name = name.lower()
        if name == b"content-length":
            lengths.update(map(bytes.strip, value.split(b",")))
        elif name == b"transfer-encoding":
            if is_chunked or value.lower() != b"chunked":
                raise error("The only Transfer-Encoding that is understood is chunked, once.")
            is_chunked = True
        elif name == b"connection" and b"close" in map(bytes.strip, value.lower().split(b",")):
            stays_open = False
    if not lengths:
        return _CHUNKED if is_chunked else _UNTIL_CLOSED, stays_open
    length = lengths.pop()
    if lengths or not length.isdigit() or len(length) > 20:
        raise error("The Content-Length is not one whole number.")
    return _CHUNKED if is_chunked else int(length), stays_open
