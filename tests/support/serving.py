"""The web app on a loopback port: in the test's own loop, or as an `aioflow serve` process."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, nullcontext

import httpx
import uvicorn

from aioflow.web import create_app

TOKEN = "a-token-for-tests"
BEARER = {"authorization": f"Bearer {TOKEN}"}


def api_client(engine, **options):
    """Calls the app with no socket between."""
    transport = httpx.ASGITransport(create_app(engine, token=TOKEN, **options))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost/api/v2", headers=BEARER)


@asynccontextmanager
async def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            for request in server.server_state.tasks:
                request.cancel()
            await serving


@contextmanager
def serve_process(path, home, *options, **environment):
    """Gives the process, and the link that it printed. A token that it keeps in the home is added to the link."""
    command = [sys.executable, "-m", "aioflow", "serve", str(path), "--home", str(home), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            link, kept = process.stdout.readline().split()[-1], home / "token"
            yield process, f"{link}?token={kept.read_text().strip()}" if kept.exists() else link
        finally:
            process.terminate()
