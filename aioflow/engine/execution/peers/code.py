"""A digest of a DAG's code, which is equal in two processes only if either may run the other's tasks.

It covers the graph, the files that define the DAG and its tasks, and the project's own files that those import.
Imports are read from the text, so the digest does not depend on what else a process has imported.
"""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from aioflow.core.graphs import Graph
from aioflow.loading.dag_file import is_isolated
from aioflow.loading.layout import read_or_none
from aioflow.model.dag import DAG
from aioflow.model.values.fingerprint import fingerprint

_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+import[ \t]+(\([^)]*\)|[^\n#]+)|import[ \t]+([^\n#]+))", re.MULTILINE
)
_NAME = re.compile(r"[\w.]+")

_digests: WeakKeyDictionary[DAG, str] = WeakKeyDictionary()


def digests_of(dags: Iterable[DAG], loaded_at: float) -> dict[DAG, str]:
    """It reads files, so call it in a thread. `loaded_at` is a time by which DAG objects had been imported."""
    files = _Files(loaded_at)
    return {dag: _digests.get(dag) or _digests.setdefault(dag, files.digest(dag)) for dag in dags}


class _Files:
    def __init__(self, loaded_at: float) -> None:
        self._loaded_at = loaded_at
        self._read = cache(read_or_none)
        self._imported_by = cache(_imported_by)
        self._hash = cache(_hash)

    def digest(self, dag: DAG) -> str:
        pinned: Mapping[str, bytes] = dag.origin.sources if dag.origin is not None else {}
        if is_isolated(dag):
            return fingerprint([Graph.of(dag).version, sorted(map(self._hash, pinned.values()))])
        pending, bodies = {str(dag.fileloc), *pinned}, []
        for task in dag.task_dict.values():
            kind = task.operator_class
            defined_in = getattr(sys.modules.get(kind.__module__), "__file__", None)
            if defined_in and not kind.__module__.startswith("aioflow.") and not _is_installed(Path(defined_in)):
                pending.add(defined_in)
            function: Any = getattr(task, "python_callable", None)
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code is not None and (code.co_filename in pinned or self._read(code.co_filename)):
                pending.add(code.co_filename)
                bodies.append([kind.__qualname__, code.co_qualname, code.co_firstlineno])
            else:
                bodies.append([kind.__qualname__, code and [code.co_code.hex(), code.co_names, code.co_consts]])
        found: dict[str, str] = {}
        while pending:
            file = pending.pop()
            if (real := os.path.realpath(file)) in found or not (source := pinned.get(file) or self._read(file)):
                continue
            # What is on disk may no longer be what runs here. Such code matches no other.
            is_stale = dag.origin is None and self._has_changed(file)
            found[real] = os.urandom(8).hex() if is_stale else self._hash(source)
            pending.update(self._imported_by(file, source))
        return fingerprint([Graph.of(dag).version, bodies, sorted(found.values())])

    def _has_changed(self, file: str) -> bool:
        try:
            return os.stat(file).st_ctime > self._loaded_at
        except OSError:
            return True


def _hash(source: bytes) -> str:
    # A checkout on another system may have other line ends.
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _imported_by(file: str, source: bytes) -> list[str]:
    path = Path(file)
    top = path
    while (top.parent / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    found = []
    for level, name in _imports_in(source.decode(errors="replace")):
        parts = name.split(".")
        # Beside an installed package lie all the other libraries.
        is_foreign = parts[0] == "aioflow" or (_is_installed(path) and parts[0] != top.stem)
        if level > len(path.parents) or (not level and is_foreign):
            continue
        module = path.parents[level - 1] if level else top.parent
        for part in filter(None, parts):
            module /= part
            found += [str(each) for each in (module / "__init__.py", module.with_suffix(".py")) if os.path.isfile(each)]
    return found


def _imports_in(text: str) -> Iterator[tuple[int, str]]:
    """The number of leading dots, and a name that may be a module's. A few too many do no harm."""
    for dots, module, taken, plain in _IMPORT.findall(text):
        for name in _NAME.findall(plain):
            yield 0, name
        for name in _NAME.findall(taken) or [""] * bool(taken):
            yield len(dots), f"{module}.{name}"
