"""The web app on a loopback port: in the test's own loop, or as an `aioflow serve` process."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, nullcontext

import httpx
import uvicorn
from support.servers import missing

from aioflow.web import create_app

TOKEN = "a-token-for-tests"
BEARER = {"authorization": f"Bearer {TOKEN}"}
CHROMIUM_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # The browser's own address bar and buttons are web pages too, and take longer to load than most tests.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,InitialWebUI,WebUIReloadButton,"
    "SpareRendererForSitePerProcess,PaintHolding",
    "--disable-gpu",
    "--disable-software-rasterizer",
]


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


@asynccontextmanager
async def browser_page(planted=None):
    """Fails on any error of the page or the server that does not say `planted`,
    or if the page asks another server for anything."""
    from playwright.async_api import async_playwright, expect

    # The shell starts and draws for a fraction of what the whole browser needs.
    chromium = shutil.which("chromium-headless-shell") or shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        missing("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = await browser.new_page(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        # The browser also logs each refusal by the server, with no arguments. The pages expect those, and show them.
        page.on("console", lambda line: line.type == "error" and line.args and faults.append(line.text))
        page.on("response", lambda reply: reply.status == 500 and faults.append(reply.url))
        page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1", "data:")) or faults.append(sent.url))
        try:
            yield page
        finally:
            await browser.close()
    assert not [fault for fault in faults if not (planted and planted in str(fault))]
