"""Running a program from task code, with its output in the try's log."""

import asyncio
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from aioflow.hooks.base import BaseHook
from aioflow.model.host import dual
from aioflow.model.process import run_process


class SubprocessResult(NamedTuple):
    exit_code: int
    output: str
    """The last line."""


class SubprocessHook(BaseHook):
    """Runs a program with its output in the try's log. The result has `exit_code`, and the last line as `output`."""

    _running: "asyncio.Task[int] | None" = None

    @dual
    async def run_command(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        output_encoding: str = "utf-8",
        cwd: Any = None,
    ) -> SubprocessResult:
        """Run it in `cwd`, or else in an empty folder. All that it starts ends with it, or with the attempt."""
        last_line = ""

        def on_line(line: str) -> None:
            nonlocal last_line
            last_line = line.rstrip()
            self.log.info("%s", last_line)

        argv = [command] if isinstance(command, str) else command
        with nullcontext(cwd) if cwd else tempfile.TemporaryDirectory(prefix="aioflow-") as folder:
            process = run_process(argv, env=env, cwd=folder, on_line=on_line, encoding=output_encoding)
            running = self._running = asyncio.create_task(process)
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError:
                _terminate(running)
                await asyncio.wait([running])
                raise
            finally:
                self._running = None
        return SubprocessResult(-signal.SIGTERM if running.cancelled() else running.result(), last_line)

    def send_sigterm(self) -> None:
        """End the command that is running, from any thread. `run_command` then returns."""
        if (running := self._running) is not None:
            running.get_loop().call_soon_threadsafe(_terminate, running)


def _terminate(running: "asyncio.Task[int]") -> None:
    # A second cancellation would kill the command before its time to clean up is over.
    if not running.cancelling():
        running.cancel()
