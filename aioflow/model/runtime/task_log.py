"""Each try's log: `ti.log`, `self.log`, and on request `print` and `logging` too."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from aioflow.model.host import running

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance

_NAME = "aioflow.task"
_LONGEST_UNFINISHED_LINE = 2**20
_FORMATTER = logging.Formatter()


def write_lines(ti: "TaskInstance", text: str, level: str = "INFO") -> None:
    """Add one entry to a try's log. `text` has no final newline."""
    host = ti.host
    milliseconds = int(host.now() * 1000)
    host.write_log(ti, f"[{_stamp(milliseconds // 1000)}.{milliseconds % 1000:03}Z] {level} - {text}\n")


@lru_cache(maxsize=2)
def _stamp(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def finish_line(ti: "TaskInstance") -> None:
    line, ti.unfinished_line = ti.unfinished_line, None
    if line:
        write_lines(ti, line.decode(errors="replace"))


def _print(ti: "TaskInstance", data: bytes) -> None:
    """A line is kept as bytes until it is whole, since a character may come in two writes."""
    whole, newline, rest = data.rpartition(b"\n")
    if newline:
        start, ti.unfinished_line = ti.unfinished_line or b"", None
        write_lines(ti, (start + whole).decode(errors="replace"))
    if rest:
        line = ti.unfinished_line = ti.unfinished_line or bytearray()
        line += rest
        if len(line) > _LONGEST_UNFINISHED_LINE:
            finish_line(ti)


class _TryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        ti = running.get()
        if ti is not None:
            _write_record(ti, record)
        elif logging.root.handlers == [self] and record.levelno >= logging.WARNING and not _has_own_handler(record):
            # Our presence on the root logger has switched off what Python does when nothing is set up.
            sys.stderr.write(_FORMATTER.format(record) + "\n")


def _has_own_handler(record: logging.LogRecord) -> bool:
    return any(logger.handlers for logger in _logger_chain(record) if logger is not logging.root)


def _logger_chain(record: logging.LogRecord) -> Iterator[logging.Logger]:
    """The loggers whose handlers get this record."""
    logger: Any = logging.root.manager.loggerDict.get(record.name, logging.root)
    while isinstance(logger, logging.Logger):
        yield logger
        logger = logger.propagate and logger.parent


def _write_record(ti: "TaskInstance", record: logging.LogRecord) -> None:
    try:
        text = _FORMATTER.format(record)
    except Exception as error:
        text = _unformatted(record.msg, record.args, error)
    write_lines(ti, text, record.levelname)


def _records_are_plain() -> bool:
    return logging.getLogRecordFactory() is logging.LogRecord


def _message(msg: object, args: Any) -> str:
    """What a record would give."""
    if args and len(args) == 1 and isinstance(args[0], Mapping) and args[0]:
        [args] = args
    try:
        return str(msg) % args if args else str(msg)
    except Exception as error:
        return _unformatted(msg, args, error)


def _unformatted(msg: object, args: Any, error: Exception) -> str:
    return f"{msg!r} could not be formatted with {args!r}: {error}"


class TryLogger(logging.Logger):
    """Unknown to `logging`'s registry, which would keep it for ever."""

    _cache: dict[int, bool]

    def __init__(self, ti: "TaskInstance | None") -> None:
        # What the base class would set, at a fraction of the cost: each use of `ti.log` makes one of these.
        self.name, self.level, self.parent, self.propagate, self.disabled = _NAME, logging.INFO, None, True, False
        self.filters, self.handlers, self._cache = [], [], {}
        self._ti = ti

    def isEnabledFor(self, level: int) -> bool:
        # The base class caches its answers, and only registered loggers hear of a new level.
        return level >= self.level

    def _log(self, level: int, msg: object, args: Any, *more: Any, **fields: Any) -> None:
        """Airflow 3's loggers take fields by name, as in `log.info("Started", job=7)`."""
        ti = self._ti or running.get()
        if ti is not None and not (more or fields or self.filters or self.handlers) and _records_are_plain():
            # Nothing would see a record, and making one costs more than all the rest.
            return write_lines(ti, _message(msg, args), logging.getLevelName(level))
        known = {name: fields.pop(name) for name in ("exc_info", "extra", "stack_info", "stacklevel") if name in fields}
        if fields:
            text = " ".join(f"{name}={value}" for name, value in fields.items())
            msg = f"{msg} {text.replace('%', '%%') if args else text}"
        known["stacklevel"] = known.get("stacklevel", 1) + 1
        super()._log(level, msg, args, *more, **known)

    def handle(self, record: logging.LogRecord) -> None:
        ti = self._ti or running.get()
        if ti is None:
            fallback = logging.getLogger(_NAME)
            if fallback.isEnabledFor(record.levelno):
                fallback.handle(record)
        elif self.filter(record):
            _write_record(ti, record)
            if self.handlers:
                self.callHandlers(record)


OPERATOR_LOGGER: logging.Logger = TryLogger(None)
"""Writes to the log of whichever try is running, and to the logger `aioflow.task` outside one."""


class _Stream:
    """Takes the place of `sys.stdout` or `sys.stderr`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def write(self, text: str) -> int:
        ti = running.get()
        if ti is None:
            return int(self._original.write(text) or 0)
        caller = sys._getframe(1)
        if caller.f_code is logging.StreamHandler.emit.__code__ and logging.root in _logger_chain(
            caller.f_locals["record"]
        ):
            # Our handler on the root logger gets the same record.
            return len(text)
        _print(ti, str.encode(text, errors="backslashreplace"))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        return running.get() is None and bool(self._original.isatty())

    @property
    def buffer(self) -> Any:
        return self._original.buffer if running.get() is None else _Bytes(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _Bytes:
    def __init__(self, original: Any) -> None:
        self._original = original

    def write(self, data: bytes) -> int:
        ti = running.get()
        if ti is None:
            return int(self._original.buffer.write(data) or 0)
        _print(ti, bytes(data))
        return len(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original.buffer, name)


def _outside_tasks(record: logging.LogRecord) -> bool:
    return running.get() is None


def _install(undo: ExitStack) -> None:
    root = logging.root
    for handler in root.handlers:
        if getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
            handler.addFilter(_outside_tasks)
            undo.callback(handler.removeFilter, _outside_tasks)
    for name in ("stdout", "stderr"):
        undo.callback(setattr, sys, name, getattr(sys, name))
        setattr(sys, name, _Stream(getattr(sys, name)))
    ours = _TryHandler()
    root.addHandler(ours)
    undo.callback(root.removeHandler, ours)
    if root.level > logging.INFO:
        undo.callback(root.setLevel, root.level)
        root.setLevel(logging.INFO)


_capture_lock = threading.Lock()
_captures: list[None] = []
_undo_capture = ExitStack()


@contextmanager
def capture_output() -> Iterator[None]:
    """Send tasks' `print` and `logging` to their tries' logs. Other code writes where it did. Uses may overlap."""
    with _capture_lock:
        if not _captures:
            _install(_undo_capture)
        _captures.append(None)
    try:
        yield
    finally:
        with _capture_lock:
            _captures.pop()
            if not _captures:
                _undo_capture.close()
