"""The transport reads a server's bytes as httpx's own does, however they are split."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import httpx
import pytest

from aioflow.connections.http_transport import Transport

OK = b"HTTP/1.1 200 OK\r\n"
HI = b"Content-Length: 2\r\n\r\nhi"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
ANSWERS = {
    "length": OK + b"Set-Cookie: a=1\r\nSet-Cookie:b=2 \r\nEmpty:\r\nName: caf\xe9\r\n" + HI,
    "no reason": b"HTTP/1.1 200\r\n" + HI,
    "bare newlines": b"HTTP/1.1 404 Not Found\nContent-Length: 2\n\nhi",
    "folded header": OK + b"Long: a\r\n\t b\r\n" + HI,
    "early hints": b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n" + OK + HI,
    "not modified": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
    "no content": b"HTTP/1.1 204 No Content\r\n\r\n",
    "until closed": b"HTTP/1.0 200 OK\r\n\r\nall of it",
    "chunks": CHUNKED + b"2;note=1\r\nhi\r\nA \r\n0123456789\r\n0\r\n\r\n",
    "trailers": CHUNKED + b"2\r\nhi\r\n0\r\nDigest: x\r\n\r\n",
    "chunks and a length": OK + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
    "nothing": b"",
    "not HTTP": b"SSH-2.0-OpenSSH\r\n\r\n",
    "blank line first": b"\r\n" + OK + HI,
    "cut in the head": OK + b"Content-Le",
    "cut in the body": OK + HI[:-1],
    "cut in a chunk": CHUNKED + b"5\r\nhi",
    "no last chunk": CHUNKED + b"2\r\nhi\r\n",
    "bad chunk size": CHUNKED + b"-2\r\nhi\r\n0\r\n\r\n",
    "long chunk": CHUNKED + b"1\r\nhi\r\n0\r\n\r\n",
    "two lengths": OK + b"Content-Length: 3\r\n" + HI,
    "bad length": OK + b"Content-Length: +2\r\n\r\nhi",
    "other coding": OK + b"Transfer-Encoding: gzip\r\n\r\nhi",
    "space in a name": OK + b"A name: 1\r\n" + HI,
    "endless head": OK + b"A: " + b"x" * 200_000,
}


@asynccontextmanager
async def serving(handle):
    handlers = []

    async def connected(reader, writer):
        handlers.append(asyncio.current_task())
        try:
            await handle(reader, writer)
        except (ConnectionError, asyncio.IncompleteReadError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(connected, "127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/a b?c=d"
        await asyncio.gather(*handlers)


def ours():
    return Transport(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


def theirs():
    return httpx.AsyncHTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


async def exchange(transport, url, method="GET", **parts):
    request = httpx.Request(method, url, **parts)
    await request.aread()
    try:
        response = await transport.handle_async_request(request)
        response.request = request
        return response.status_code, response.reason_phrase, response.headers.raw, await response.aread()
    except httpx.TransportError as error:
        return type(error)


@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.parametrize("drips", [False, True])
async def test_an_answer_is_read_or_refused_as_httpx_would(name, drips):
    answer = ANSWERS[name]
    step = len(answer) // 200 + 1 if drips else len(answer) + 1

    async def send_answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for at in range(0, len(answer), step):
            writer.write(answer[at : at + step])
            await writer.drain()
            await asyncio.sleep(0)

    async with serving(send_answer) as url, ours() as fast, theirs() as usual:
        assert await exchange(fast, url) == await exchange(usual, url)


@pytest.mark.parametrize(
    ("first", "method", "connections"),
    [
        (OK + HI, "GET", 1),
        (OK + HI[:-2], "HEAD", 1),
        (ANSWERS["trailers"], "GET", 1),
        (OK + b"Connection: Keep-Alive, Close\r\n" + HI, "GET", 2),
        (b"HTTP/1.0 200 OK\r\n" + HI, "GET", 2),
        (OK + HI + OK + b"Content-Length: 6\r\n\r\nforged", "GET", 2),
    ],
)
async def test_a_connection_is_used_again_only_after_a_whole_answer_and_nothing_more(first, method, connections):
    answers, accepted = [first, OK + HI], []

    async def answer_each(reader, writer):
        accepted.append(writer)
        while await reader.readuntil(b"\r\n\r\n"):
            writer.write(answers.pop(0))

    async with serving(answer_each) as url, ours() as transport:
        await exchange(transport, url, method)
        assert (await exchange(transport, url))[3] == b"hi"
    assert len(accepted) == connections


@pytest.mark.parametrize(
    "parts",
    [
        {"content": b"body"},
        {"content": b"body", "headers": {"transfer-encoding": "chunked", "content-length": "4"}},
        {"headers": {"x-note": "two  words", "x-empty": ""}},
    ],
)
async def test_a_request_is_written_as_httpx_would(parts):
    heard = []

    async def listen(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        end = b"0\r\n\r\n" if b"chunked" in head else parts.get("content")
        heard.append(head + (await reader.readuntil(end) if end else b""))
        writer.write(OK + HI)

    async with serving(listen) as url, ours() as fast, theirs() as usual:
        assert await exchange(fast, url, "POST", **parts) == await exchange(usual, url, "POST", **parts)
    assert heard[0] == heard[1]


@pytest.mark.parametrize(
    "parts",
    [
        *({"headers": {"x-note": value}} for value in ("a\nb", "a\r", " a", "a\0b")),
        *({"headers": {name: "b"}} for name in ("a: b", "a\r\nb", "", "a:\0")),
        {"headers": {"content-length": "3"}, "content": b"body"},
        {"method": "GET /other"},
    ],
)
async def test_a_malformed_request_is_not_sent(parts):
    heard = []

    async def listen(reader, writer):
        heard.append(await reader.read())

    async with serving(listen) as url, ours() as transport:
        assert await exchange(transport, url, **parts) is httpx.LocalProtocolError
    assert not heard


@pytest.mark.parametrize("said", [b"", OK + HI])
async def test_an_answer_in_the_clear_is_not_taken_for_one_over_tls(said):
    async def speak_first(reader, writer):
        writer.write(said)

    async with serving(speak_first) as url, ours() as transport:
        assert await exchange(transport, url.replace("http", "https")) is httpx.ConnectError
