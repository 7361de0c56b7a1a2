"""Importing classes and functions by their paths."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

# The modules of a DAG folder that runs in the host's process are inside a package with this name and perhaps a number.
FOLDER_PACKAGE = "aioflow_dags"
# Ends the name of a DAG file's own module, where the plain name must stay free.
AS_DAG_FILE = "_as_dag_file"
folder_packages: dict[str, str] = {}
"""The folder of each."""

_IN_FOLDER = re.compile(rf"^{FOLDER_PACKAGE}(_\w+)?\.")


def portable_name(name: str) -> str:
    """A dotted name as it is stored: the same wherever its folder lies, and whichever process has loaded it."""
    return _IN_FOLDER.sub("", name)


def local_names(module: str, package: str = "") -> Iterator[str]:
    """What a stored module may be called in this process, the likeliest first. `package` is the asking DAG's."""
    module = portable_name(module)
    other = module.removesuffix(AS_DAG_FILE) if module.endswith(AS_DAG_FILE) else module + AS_DAG_FILE
    for prefix in (package, "") if package else ("", *reversed(folder_packages)):
        yield from (f"{prefix}.{name}".lstrip(".") for name in (module, other))


def package_holding(file: str) -> str:
    """That of the innermost folder which holds the file, if this process has loaded one."""
    holding = [package for package, folder in folder_packages.items() if file.startswith(folder + os.sep)]
    return max(reversed(holding), key=lambda package: len(folder_packages[package]), default="")


def load(path: str) -> Any:
    """The object that "module:name" stands for."""
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)


def callers_importer() -> Callable[[str], Any]:
    """A function that imports a dotted path as the calling file would, so with its siblings and its `airflow`."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("aioflow."):
        frame = frame.f_back
    return _importer(frame.f_builtins["__import__"])


def importer_of(kind: type) -> Callable[[str], Any]:
    """The same for the file that defines a class."""
    names = getattr(sys.modules.get(kind.__module__), "__builtins__", None)
    return _importer(names["__import__"] if isinstance(names, dict) else __import__)


def _importer(builtin_import: Callable[..., Any]) -> Callable[[str], Any]:
    def find(path: str) -> Any:
        module, _, name = path.rpartition(".")
        if not module:
            raise ImportError(f"{path!r} is not a dotted path, such as 'package.module.Name'.")
        try:
            return getattr(builtin_import(module, None, None, [name]), name)
        except AttributeError:
            raise ImportError(f"The module {module!r} has no {name!r}.") from None

    return find


def import_string(dotted_path: str) -> Any:
    return callers_importer()(dotted_path)
