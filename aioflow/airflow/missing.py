"""Names that Airflow has and aioflow lacks. Shared modules import much that a DAG never uses, so only use fails.

A library gets a placeholder only in a plain `import`, since it finds its way by trying paths until one exists.
"""

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

from aioflow.airflow.providers import files, record
from aioflow.exceptions import AirflowException
from aioflow.loading.modules import SourceLoader

on_missing: ContextVar[Callable[[str, int, str], None] | None] = ContextVar("aioflow_on_missing", default=None)
"""While a file loads: told the file, the line and the name."""

_PLUMBING = ("importlib", "_frozen_importlib", "aioflow.", "typing", "_pytest.monkeypatch", "mock.")
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}


class NotSupported(AirflowException, NotImplementedError):
    """A DAG file used a part of Airflow that aioflow lacks."""


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame


def _is_library(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").startswith(files.PREFIX):
        return True
    is_installed = any(f"{kind}-packages" in frame.f_code.co_filename for kind in ("site", "dist"))
    return is_installed and not isinstance(frame.f_globals.get("__loader__"), SourceLoader)


def caller_is_library() -> bool:
    """Whether the code that asks is a provider's or another installed package's, and not the user's own."""
    return _is_library(_caller())


def wants_placeholder(name: str, is_module: bool = False) -> bool:
    """Libraries try one path after another, and look for other providers. Only their plain imports get one."""
    frame = _caller()
    if not _is_library(frame):
        return True
    if is_module and absent_package(name) is not None:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("IMPORT_NAME", "IMPORT_FROM")


def absent_package(name: str) -> str | None:
    """The provider that would have the name, unless it is installed or is the standard one."""
    package = files.package_for(name)
    if package is None or package.endswith("providers-standard"):
        return None
    return None if files.is_folder(package.removeprefix("apache-").replace("-", ".")) else package


def advice_on(name: str) -> str:
    """How to get a name that a provider has, or nothing."""
    if (package := absent_package(name)) is None:
        return ""
    first = "" if record.is_enabled() else "`aioflow providers enable` and then "
    return f" It needs a provider: run {first}`pip install {package}`."


def refuse(name: str) -> NoReturn:
    frame = _caller()
    advice = advice_on(name) or (
        " Check the spelling, or do this step in a Python or Bash task."
        " docs/reference/airflow.md lists what is supported."
    )
    raise NotSupported(
        f"aioflow does not have {name}, which is used at {frame.f_code.co_filename}:{frame.f_lineno}.{advice}"
    )


class _Missing(type):
    """The type of a placeholder. One can be imported, subclassed, caught and named in annotations, and no more."""

    _airflow_name: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return missing_name(f"{cls._airflow_name}.{name}")

    def __getitem__(cls, item: Any) -> Any:
        return cls

    def _used(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(cls._airflow_name)

    __call__ = __bool__ = __str__ = __format__ = __iter__ = __contains__ = __int__ = __float__ = __fspath__ = _used
    __add__ = __radd__ = __lt__ = __le__ = __gt__ = __ge__ = __rshift__ = __rrshift__ = _used

    def __eq__(cls, other: object) -> bool:
        # `typing` compares types with each other. A comparison with a value is a decision made on a missing constant.
        if isinstance(other, str | int | float):
            refuse(cls._airflow_name)
        return cls is other

    __hash__ = type.__hash__


@functools.cache
def missing_name(name: str) -> type:
    module, _, short = name.rpartition(".")
    # An exception class, so that `except TheName:` is valid and never matches.
    return _Missing(short, (Exception,), {"_airflow_name": name, "__module__": module})


def note_missing(name: str) -> None:
    """Warn of the name, or raise ImportError where the file has a fallback for that."""
    frame = _caller()
    file, line = frame.f_code.co_filename, frame.f_lineno
    for first, last in _guarded_imports("".join(linecache.getlines(file, frame.f_globals))):
        if first <= line <= last:
            raise ModuleNotFoundError(f"aioflow does not have {name}", name=name)
    # The user can do nothing about a provider's imports.
    if (report := on_missing.get()) is not None and not frame.f_globals.get("__name__", "").startswith(files.PREFIX):
        report(file, line, name)


@functools.lru_cache(maxsize=16)
def _guarded_imports(source: str) -> list[tuple[int, int]]:
    """The lines of the imports that stand in a `try` which catches ImportError."""
    if not any(error in source for error in _IMPORT_ERRORS):
        return []
    return [
        (statement.lineno, statement.end_lineno or statement.lineno)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Try) and any(map(_catches_import_error, node.handlers))
        for statement in node.body
        if isinstance(statement, ast.Import | ast.ImportFrom)
    ]


def _catches_import_error(handler: ast.ExceptHandler) -> bool:
    caught = () if handler.type is None else ast.walk(handler.type)
    return any(isinstance(node, ast.Name) and node.id in _IMPORT_ERRORS for node in caught)
