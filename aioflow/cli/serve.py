"""`aioflow serve`: the scheduler, the web UI and the REST API in one process."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aioflow.cli import common, output
from aioflow.exceptions import InvalidRequest

if TYPE_CHECKING:
    from aioflow.engine.api.engine import Engine
    from aioflow.web.sign_in import Token

TOKEN_FILE = "token"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@common.home_option
@click.option("--host", default="127.0.0.1", envvar="AIOFLOW_HOST", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=common.whole(0, 65535), default=8080, envvar="AIOFLOW_PORT", show_default=True, help="0 is any."
)
@click.option("--unpause", is_flag=True, help="Run a folder's DAGs at once, except those that someone has paused.")
@click.option(
    "--allowed-hosts",
    envvar="AIOFLOW_ALLOWED_HOSTS",
    default="",
    metavar="NAMES",
    help="More names to answer to, with commas between.",
)
@click.option("--retain", metavar="PERIOD", help="How long finished runs are kept, as in 30d.  [default: for ever]")
@click.option("--lead/--no-lead", default=None, help="With --no-lead, never schedule, and run tasks only by --work.")
@click.option("--work", metavar="yes|no|QUEUES", help="Run tasks on any host, run none, or only those of these queues.")
@common.engine_options
def serve(
    path: Path, host: str, port: int, unpause: bool, base_url: str | None, allowed_hosts: str, **settings: Any
) -> None:
    """Schedule a folder or file of DAGs, with the web UI and REST API.

    AIOFLOW_TOKEN sets the access token. Otherwise one is made, and kept in the home's file `token`: to change it,
    delete that and restart. A browser sends its cookie to every port of a host, so on a shared host give the server a
    name of its own.

    A folder's DAGs start paused, and changed files are loaded again. On a terminal, the printed link signs in one
    browser within 15 minutes. SIGTERM or Ctrl-C gives running tasks their grace, and a second signal ends it at once.
    """
    from aioflow import airflow
    from aioflow.engine.api.engine import Engine
    from aioflow.engine.api.front_ends import config_of, setting, source_of
    from aioflow.model.runtime.task_log import capture_output
    from aioflow.secrets.masking import register
    from aioflow.web import create_app

    with _listen(host, port) as listener:
        shown_host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        base_url = setting("base_url", base_url, f"http://{shown_host}:{listener.getsockname()[1]}", str)
        engine = Engine(path, base_url=base_url, **settings)
        source_of(engine).unpause = unpause
        given = os.environ.get("AIOFLOW_TOKEN", "").strip()
        token = given or _kept_token(config_of(engine).home)
        app = create_app(engine, token=token, allowed_hosts=[host, *allowed_hosts.replace(",", " ").split()])
        kept_in = "AIOFLOW_TOKEN" if given else str(config_of(engine).home / TOKEN_FILE)
        register(token)
        output.log_to_stderr(logging.INFO)
        airflow.install()
        with output.masked_output(), capture_output():
            asyncio.run(_serve(engine, app, listener, kept_in))


async def _serve(engine: "Engine", app: Any, listener: socket.socket, token_source: str) -> None:
    import uvicorn

    from aioflow.engine.api.front_ends import config_of

    class Server(uvicorn.Server):
        @contextmanager
        def capture_signals(self) -> Iterator[None]:
            # uvicorn would raise the signal again when it ends, before the engine has stopped.
            yield

    config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, timeout_graceful_shutdown=5)
    server, loop, stopping = Server(config), asyncio.get_running_loop(), asyncio.Event()

    def stop(*_: object) -> None:
        app.state.closing = server.should_exit = True
        stopping.set()
        # A second signal ends the process at once, which loses nothing that was acknowledged.
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    config_of(engine).on_death = stop
    serving = None
    try:
        async with engine:
            common.collect_seldom()
            await _announce(engine)
            _invite(config_of(engine).base_url, app.state.token, token_source)
            serving = asyncio.ensure_future(server.serve([listener]))
            serving.add_done_callback(stop)
            await stopping.wait()
            click.echo("Stopping.", err=True)
    finally:
        if serving is not None:
            await serving


async def _announce(engine: "Engine") -> None:
    from aioflow.engine.api.front_ends import config_of, source_of

    paused = (await engine.dags(paused=True, loaded=True, limit=0)).total
    found, errors = len(source_of(engine).dags), len(source_of(engine).errors)
    notes = [f"{paused:,} paused"] * bool(paused) + [output.count(errors, "load error")] * bool(errors)
    verb = "Serving" if engine.is_leader else "Standing by, behind another engine on this home, with"
    if not config_of(engine).lead:
        verb = "Working, and serving the pages, with" if config_of(engine).work else "Serving only the pages, with"
    in_brackets = f" ({', '.join(notes)})" if notes else ""
    click.echo(f"{verb} {output.count(found, 'DAG')}{in_brackets} from {source_of(engine).path}", err=True)


def _invite(base_url: str, token: "Token", token_source: str) -> None:
    """Only a terminal gets a link that signs in. It does not hold the token, since a terminal may be recorded too."""
    if sys.__stdout__ is not None and sys.__stdout__.isatty():
        query, advice = f"?code={token.new_code()}", "This link signs you in once. After that, use"
    else:
        query, advice = "", "Sign in with"
    click.echo(f"Open {base_url}/{query}", sys.__stdout__)
    click.echo(f"{advice} the access token in {token_source}", err=True)


def _listen(host: str, port: int) -> socket.socket:
    """Before the engine starts, so that no task runs in a process that is about to fail."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such address"
        raise InvalidRequest(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from None
    # Connections inherit it. Without it, a small reply can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _kept_token(home: Path) -> str:
    file = home / TOKEN_FILE
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=home) as draft:
            draft.write(secrets.token_urlsafe(24) + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            # Linking never replaces, so a token that is there already stays.
            with suppress(FileExistsError):
                os.link(draft.name, file)
        return file.read_text("utf-8-sig").strip()
    except OSError as error:
        raise InvalidRequest(f"The token cannot be kept in {file}: {error.strerror}. Give another --home.") from None
