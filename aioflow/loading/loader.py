"""Loading DAGs from a file or a folder, and loading again what has changed."""

import importlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from aioflow.exceptions import InvalidRequest
from aioflow.loading.dag_file import DagFile, Origin, Problem, Write, load_file, lock
from aioflow.loading.discovery import may_hold_dags, python_files, zipped_files
from aioflow.loading.layout import Layout, read_or_none, zip_of
from aioflow.loading.libraries import leading_imports
from aioflow.loading.modules import latest_folders, plugin_files
from aioflow.loading.namespace import Namespace, host_path
from aioflow.loading.own_process import importable_name
from aioflow.loading.stand_ins import Delegate
from aioflow.model.dag import DAG
from aioflow.model.host import Secrets, ambient

__all__ = ["Changes", "Folder", "Loaded", "Problem", "load_path"]

LOAD_TIMEOUT = 30.0
# Files that have changed must hold still for this many seconds, since half of one may be a valid, shorter DAG.
STILL_FOR = 1.0
# So that a file which changes all the time does not keep the others from loading.
MOST_WAITS = 10

Reader = Callable[[list[Origin], Secrets | None, float], dict[str, DagFile]]
"""Runs each file in a process of its own, within a time limit. It leaves out the native ones that got through."""


@dataclass
class Loaded:
    dags: list[DAG] = field(default_factory=list)
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    writes: dict[str, Write] = field(default_factory=dict, repr=False)
    """What the files did to variables as they loaded. It is for an engine to store."""


@dataclass
class Changes(Loaded):
    """All that the folder holds now, and how that differs from the last look. It is false if nothing does."""

    files: list[str] = field(default_factory=list)
    """The DAG files that were loaded, loaded again or removed."""
    updated: list[DAG] = field(default_factory=list)
    """The DAGs that are new, or have new code."""
    removed: list[str] = field(default_factory=list)
    """The ids of the DAGs that are gone."""

    def __bool__(self) -> bool:
        return bool(self.files)


class Folder:
    """A folder of DAG files, a zip, or one file. Variables and connections are read through `model.host.ambient`.

    With a `reader`, no Airflow file runs in this process, and a file that hangs for `timeout` seconds, or ends its
    process, is only an error. With `safe_mode`, a folder's files are run only if they mention DAGs.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        airflow_version: int | str | None = None,
        reader: Reader | None = None,
        timeout: float = LOAD_TIMEOUT,
        safe_mode: bool = True,
    ) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        if not os.path.exists(self.path) and read_or_none(self.path) is None:
            raise InvalidRequest(f"There is no file or folder at {self.path}. Give the path of a DAG file or folder.")
        self._single = not os.path.isdir(self.path)
        self._layout = Layout.of_file(zip_of(self.path) or self.path) if self._single else Layout(self.path)
        self.scan_seconds = 0.0
        """How long it last took to see what had changed."""
        self._version = _major_version(airflow_version)
        self._reader = reader
        self._timeout = timeout
        self._safe_mode = safe_mode
        self._lock = threading.RLock()
        self._files: dict[str, DagFile] = {}
        self._dags: dict[str, DAG] = {}
        self._seen: set[str] = set()
        self._contents: dict[str, bytes | None] = {}
        self._plugins: dict[str, str] = {}
        self._reread: dict[str, tuple[DagFile, DagFile | None]] = {}
        """For the next refresh: the old and the new result of each file that has come out differently."""
        self._writes: dict[str, Write] = {}
        self._replaced: list[Delegate] = []

    @property
    def isolated(self) -> dict[str, DagFile]:
        """The files that have been run only in other processes."""
        return {file: loaded for file, loaded in self._files.copy().items() if loaded.origin.isolated}

    def loaded_at(self, origin: Origin) -> float:
        """When the file last came out as this. 0 if it has since been replaced."""
        loaded = self._files.get(origin.file)
        return loaded.loaded_at if loaded is not None and loaded.origin is origin else 0

    def release(self) -> str:
        return os.path.realpath(self._layout.folder)

    def take_writes(self) -> dict[str, Write]:
        """What files have done to variables as they loaded, since the last call."""
        writes, self._writes = self._writes, {}
        return writes

    def reread(self, files: Iterable[str]) -> bool:
        """Run isolated files again, and tell if `refresh` has news. This blocks, but holds up no `refresh`."""
        isolated = self.isolated
        before = {file: isolated[file] for file in files if file in isolated}
        origins = [replace(old.origin, sources=dict(old.origin.sources), compiled={}) for old in before.values()]
        found, news = self._read(origins), False
        for file, old in before.items():
            new = found.get(file)
            if new is None or not _is_same(old, new):
                self._reread[file], news = (old, new), True
                continue
            old.loaded_at, old.reads = new.loaded_at, new.reads
            self._writes |= new.writes
            if old.delegate is not None and new.delegate is not None:
                old.delegate.take_over(new.delegate)
        return news

    def refresh(self, expired: Collection[str] = (), patient: bool = False) -> Changes:
        """Load the files that are new, `expired` or changed, or whose siblings or variables changed. This blocks.

        If `patient`, it first waits for any writing to end.
        """
        with self._lock:
            # By now the engine has let go of their DAGs.
            while self._replaced:
                self._replaced.pop().close()
            latest_folders[:] = [self._layout.folder]
            touched: list[str] = []
            outdated: set[str] = set()
            waits = MOST_WAITS if patient else 0
            while True:
                release = self.release()
                unreadable: list[OSError] = []
                began = time.monotonic()
                contents, wanted, changed = self._scan(release, unreadable)
                outdated |= changed
                unchanged = (self._files.keys() & expired) - outdated
                stale = [file for file in wanted if file in outdated or file in unchanged or file not in self._files]
                gone = sorted(self._files.keys() - set(wanted))
                self.scan_seconds = time.monotonic() - began
                before, self._contents = self._contents, contents
                if waits and (stale or gone) and contents != before:
                    waits -= 1
                    time.sleep(STILL_FOR)
                    continue
                outdated = set()
                for file in gone:
                    self._keep(file, None)
                touched += [*self._load(stale, contents, release, unchanged), *gone]
                # A link that was swapped meanwhile would leave the folder half old and half new.
                if self.release() == release:
                    break
            changes = self._gather(list(dict.fromkeys(touched)))
        changes.errors += [
            Problem(error.filename, None, f"It cannot be read: {error.strerror}.") for error in unreadable
        ]
        return changes

    def _scan(self, release: str, unreadable: list[OSError]) -> tuple[dict[str, bytes | None], list[str], set[str]]:
        """What the files hold, which of them may have DAGs, and which of those loaded have changed."""
        if not self._single:
            found = list(python_files(self.path, unreadable.append, zips=True))
        else:
            found = zipped_files(self.path, unreadable.append) if self.path.lower().endswith(".zip") else [self.path]
        importlib.invalidate_caches()
        contents = {file: read_or_none(file) for file in found}
        wanted = [
            file
            for file, source in contents.items()
            if (source is not None or os.path.lexists(file))
            and (file == self.path or not self._safe_mode or source is None or may_hold_dags(source))
        ]
        plugins = plugin_files(self._layout)
        outdated = self._outdated(contents, release, any_new=not self._seen.issuperset(found))
        if self._plugins != plugins:
            outdated.update(self._files)
        self._seen, self._plugins = set(found), plugins
        return contents, wanted, outdated

    def _outdated(self, contents: dict[str, bytes | None], release: str, any_new: bool) -> set[str]:
        """The loaded files that would not give the same result now."""
        store = ambient.get()
        outdated: set[str] = set()
        spoilt: set[str] = set()
        for file, loaded in self._files.items():
            sources = loaded.origin.sources
            contents.update({needed: read_or_none(needed) for needed in sources if needed not in contents})
            if loaded.origin.release != release or (
                store is not None and any(getattr(store, kind)(key) != was for (kind, key), was in loaded.reads.items())
            ):
                outdated.add(file)
                # Any of its siblings may hold the old value, and native files share those.
                spoilt.update(() if loaded.origin.isolated else sources)
            edited = any(contents[needed] != source for needed, source in sources.items())
            # A new file may be the sibling that a broken one lacked.
            if edited or contents.get(file) != sources.get(file) or (any_new and loaded.errors and not loaded.fatal):
                outdated.add(file)
        native = {file: loaded.origin for file, loaded in self._files.items() if not loaded.origin.isolated}
        for layout in {origin.layout for origin in native.values()}:
            _freshen(layout, spoilt)
        return outdated.union(file for file, origin in native.items() if not spoilt.isdisjoint(origin.sources))

    def _read(self, origins: list[Origin]) -> dict[str, DagFile]:
        return self._reader(origins, ambient.get(), self._timeout) if self._reader and origins else {}

    def _load(
        self, files: list[str], contents: dict[str, bytes | None], release: str, unchanged: set[str]
    ) -> list[str]:
        origins = {file: self._origin(file, contents[file], release) for file in files}
        for file in unchanged.intersection(origins):
            origins[file] = replace(origins[file], edition=self._files[file].origin.edition)
        found = self._read([origin for origin in origins.values() if not self._is_plainly_native(origin)])
        while self._reread:
            file, (old, new) = self._reread.popitem()
            if self._files.get(file) is old and file not in origins:
                origins[file] = old.origin
                found.update({} if new is None else {file: new})
            elif new is not None and new.delegate is not None:
                new.delegate.close()
        namespaces = {origin.layout for file, origin in origins.items() if file not in found}
        spoilt = {needed for file in unchanged for needed in self._files[file].origin.sources}
        packages = {layout: _freshen(layout, spoilt).package for layout in namespaces}
        for file, origin in origins.items():
            self._keep(file, found.get(file) or load_file(replace(origin, package=packages[origin.layout])))
        return list(origins)

    def _origin(self, file: str, source: bytes | None, release: str) -> Origin:
        layout = self._layout._replace(beside=zip_of(file) or self._layout.beside)
        path = layout.search_path(host_path())
        module, libraries = importable_name(file, layout, path), leading_imports(source or b"", layout, path)
        sources = {} if source is None else {file: source}
        return Origin(file, layout, self._version, sources, module=module, release=release, libraries=libraries)

    def _is_plainly_native(self, origin: Origin) -> bool:
        """Such a file, if it was named outright, needs no process to tell what it is."""
        source = origin.sources.get(origin.file, b"")
        return origin.file == self.path and b"aioflow" in source and b"airflow" not in source

    def _keep(self, file: str, loaded: DagFile | None) -> None:
        old = self._files.get(file)
        if old is not None and old.delegate is not None:
            self._replaced.append(old.delegate)
        if loaded is None:
            del self._files[file]
        else:
            self._files[file] = loaded
            self._writes |= loaded.writes

    def _gather(self, touched: list[str]) -> Changes:
        changes = Changes(files=touched)
        dags: dict[str, DAG] = {}
        files = [self._files[file] for file in sorted(self._files)]
        owners = {dag_id: dag.origin.file for dag_id, dag in self._dags.items()}
        made = [(loaded.origin.file, dag) for loaded in files for dag in loaded.dags]
        # A file that already has an id keeps it: a newcomer cannot take over a running DAG.
        for file, dag in sorted(made, key=lambda pair: owners.get(pair[1].dag_id) != pair[0]):
            first = dags.setdefault(dag.dag_id, dag)
            if first is not dag:
                changes.errors.append(self._duplicate(first, dag, file))
        for loaded in files:
            changes.errors += loaded.errors
            changes.warnings += loaded.warnings
            for dag in loaded.imported:
                dags.setdefault(dag.dag_id, dag)
        changes.errors.sort(key=lambda problem: (problem.file, problem.line or 0))
        changes.warnings = list(dict.fromkeys(changes.warnings))
        changes.dags = list(dags.values())
        changes.updated = [dag for dag_id, dag in dags.items() if self._dags.get(dag_id) is not dag]
        changes.removed = [dag_id for dag_id in self._dags if dag_id not in dags]
        self._dags = dags
        return changes

    def _duplicate(self, first: DAG, second: DAG, file: str) -> Problem:
        other = first.origin.file
        line = self._files[other].lines[first]
        return Problem(
            file,
            self._files[file].lines[second],
            f"The DAG id {second.dag_id!r} is used twice: in {other}{f':{line}' if line else ''} and in {file}. "
            "Only the first is loaded. Rename one of them.",
        )


def load_path(
    path: str | os.PathLike[str],
    *,
    airflow_version: int | str | None = None,
    reader: Reader | None = None,
    timeout: float = LOAD_TIMEOUT,
    safe_mode: bool = True,
) -> Loaded:
    """Load a DAG file, or a folder of them. A file's faults are reported, not raised. This blocks."""
    folder = Folder(path, airflow_version=airflow_version, reader=reader, timeout=timeout, safe_mode=safe_mode)
    found = folder.refresh()
    return Loaded(found.dags, found.errors, found.warnings, folder.take_writes())


def _major_version(version: int | str | None) -> int | None:
    if version is None or version == "":
        return None
    major = str(version).partition(".")[0]
    if major not in ("1", "2", "3"):
        raise InvalidRequest(f"airflow_version is {version!r}. Give 2 (which also serves for 1.10) or 3.")
    return max(int(major), 2)


def _freshen(layout: Layout, spoilt: set[str]) -> Namespace:
    """Have the siblings of native files that have changed, and those that are `spoilt`, run again when next needed."""
    with lock:
        namespace = Namespace.of(layout)
        namespace.notice_new_files()
        namespace.drop_changed()
        namespace.drop(spoilt)
    return namespace


def _is_same(old: DagFile, new: DagFile) -> bool:
    has_lost_delegate = old.delegate is not None and not old.delegate.is_alive()
    same = (old.outline, old.errors, old.origin.sources) == (new.outline, new.errors, new.origin.sources)
    return same and not has_lost_delegate
