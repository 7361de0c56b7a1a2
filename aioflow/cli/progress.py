"""What `aioflow run` shows on stderr: tasks' output and states as lines, and on a terminal a live summary below."""

import shutil
import time
from collections import Counter
from typing import TYPE_CHECKING, TextIO

import click

from aioflow.cli.output import printable, task_name, task_text
from aioflow.model.states import FINISHED
from aioflow.model.support.tracebacks import on_one_line

if TYPE_CHECKING:
    from aioflow import Event

_COLOURS = {"success": "green", "failed": "red", "upstream_failed": "red", "up_for_retry": "yellow", "running": "cyan"}
_ERASE_LINE = "\r\x1b[K"
# Past this many lines, only a problem gets a line.
_ROUTINE_LINES = 200
_QUIET_SECONDS = 2


class Progress:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._live = stream.isatty()
        self._began = time.monotonic()
        self._drawn_at = 0.0
        self._changed_at: float | None = self._began
        self._explanation = ""
        self._lines = 0
        self._unfinished: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def output(self, task_id: str, map_index: int, text: str) -> None:
        prefix = click.style(f"{task_name(task_id, map_index)} | ", dim=True)
        self.say("\n".join(prefix + self.shown(line) for line in text.splitlines()))

    def shown(self, text: str) -> str:
        return task_text(text, self._stream)

    def event(self, event: "Event", prefix: str = "") -> None:
        if event.task_id is None or event.state == "published":
            return
        self._changed_at = time.monotonic()
        name, state = prefix + task_name(event.task_id, event.map_index), str(event.state)
        self._counts[self._unfinished.pop(name, "")] -= 1
        self._counts[state] += 1
        if state not in FINISHED:
            self._unfinished[name] = state
        routine = state not in ("running", "scheduled") and self._lines < _ROUTINE_LINES
        if routine or event.reason:
            self._lines += 1
            reason = f": {printable(on_one_line(event.reason))}" if event.reason else ""
            self.say(f"{click.style(state.ljust(17), fg=_COLOURS.get(state))} {name}{reason}")

    def has_gone_quiet(self) -> bool:
        """Whether no task has run for a while, and `explain` has not been called since."""
        if self._changed_at is None or self._counts["running"]:
            return False
        return time.monotonic() - self._changed_at > _QUIET_SECONDS

    def explain(self, sentence: str) -> None:
        self._changed_at = None
        if sentence != self._explanation:
            self._explanation = sentence
            self.say(click.style(printable(sentence), dim=True))

    def say(self, text: str) -> None:
        click.echo((_ERASE_LINE if self._live else "") + text, self._stream)
        if time.monotonic() - self._drawn_at > 0.05:
            self.draw()

    def draw(self) -> None:
        if self._live:
            self._drawn_at = time.monotonic()
            names = [name for name, _ in zip(self._unfinished, range(8), strict=False)]
            line = f"{self.summary()}  {', '.join(names)}"[: shutil.get_terminal_size().columns - 1]
            click.echo(_ERASE_LINE + line, self._stream, nl=False)

    def summary(self) -> str:
        counts = ", ".join(f"{count:,} {state}" for state, count in self._counts.items() if count > 0)
        return f"{time.monotonic() - self._began:.1f} s: {counts or 'no tasks'}"

    def close(self) -> None:
        if self._live:
            click.echo(_ERASE_LINE, self._stream, nl=False)
        self._live = False
