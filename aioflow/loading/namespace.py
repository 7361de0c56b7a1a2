"""The modules of a DAG folder whose files run in the host's process, as native ones do.

They get an `__import__` of their own, which maps `airflow.*` and finds siblings, and they live in `sys.modules` under a
package of their own. So neither the host nor another folder sees them, and `sys.path` is not touched.
"""

import builtins
import importlib
import importlib.util
import os
import sys
from collections.abc import Container, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from aioflow.loading.extension import extensions
from aioflow.loading.layout import Layout, is_installed, read_or_none, zip_of
from aioflow.loading.modules import EXAMPLES, Modules, dotted_name, loading
from aioflow.model.support.importing import AS_DAG_FILE, FOLDER_PACKAGE, folder_packages

_namespaces: dict[str, "Namespace"] = {}
# Top-level modules that the host can import too. They keep their own names, so that there is one copy of each.
_shared: dict[str, "Namespace"] = {}
# Plain names under which code that goes round our `__import__` has reached siblings.
_aliases: dict[str, str] = {}
_added_to_path: set[str] = set()


class Namespace(Modules):
    def __init__(self, layout: Layout, package: str) -> None:
        super().__init__(layout)
        self.package = package
        self.imports: dict[str, set[str]] = {}
        """For each file, the siblings that it has imported."""
        self.running = ""
        self._modules: dict[str, set[str]] = {}
        self._names: dict[str, str] = {}
        self._portions: dict[str, list[str]] = {}
        """Our parts of packages that have no `__init__.py`, and of which the host has a part too."""
        self._path_before: set[str] = set()
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._near, self._far = layout.near, layout.far
        root = sys.modules[package] = ModuleType(package)
        root.__path__ = []

    @staticmethod
    def of(layout: Layout, package: str = "") -> "Namespace":
        """A worker states the package, to give classes the names that the engine knows them by."""
        if found := next((each for each in _namespaces.values() if each.layout == layout), None):
            return found
        if not _namespaces:
            sys.meta_path.insert(0, _SiblingFinder())
            sys.meta_path.append(_PlainNameFinder())
        # Numbered, so that no pickle depends on the folder's path.
        package = package or FOLDER_PACKAGE + (f"_{len(_namespaces) + 1}" if _namespaces else "")
        folder_packages[package] = layout.folder
        return _namespaces.setdefault(package, Namespace(layout, package))

    def run_file(self, file: str) -> ModuleType:
        # Another file may import this one as a sibling, and that module must not be replaced.
        name = f"{self.package}.{dotted_name(file, zip_of(file) or self.layout.folder)}{AS_DAG_FILE}"
        self.running = file
        self._path_before = set(sys.path)
        _drop_aliases()
        try:
            return self.execute(file, name)
        finally:
            if not _process_is_ours():
                _drop_aliases()
            _added_to_path.update(set(sys.path) - self._path_before)

    def import_for(self, file: str, name: str) -> ModuleType:
        token = loading.set(self)
        try:
            return self._import(name, {"__file__": file}, None, ["__name__"])
        finally:
            loading.reset(token)

    def needs(self, file: str) -> set[str]:
        found, todo = {file}, [file]
        while todo:
            fresh = self.imports.get(todo.pop(), set()) - found
            found |= fresh
            todo += fresh
        return found

    def drop_changed(self, keep: Container[str] = ()) -> None:
        """Forget the siblings that changed on disk, and those that import them, so that they are run again."""
        files = {file: source for file, source in list(self.sources.items()) if file not in keep}
        if changed := {file for file, source in files.items() if read_or_none(file) != source}:
            self.drop({file for file in files if not changed.isdisjoint(self.needs(file))})

    def notice_new_files(self) -> None:
        self._names.clear()
        self._portions.clear()
        vars(self).pop("plugin_files", None)

    def drop(self, files: set[str]) -> None:
        if not files:
            return
        names = {name for file in files for name in self._modules.pop(file, ())}
        # A package that is run again would lack the attributes of the submodules that stayed.
        packages = tuple(f"{name}." for name in names)
        for name in list(sys.modules):
            if name in names or name.startswith(packages):
                del sys.modules[name]
                parent, _, child = name.rpartition(".")
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
        for file in files:
            self.sources.pop(file, None)

    def prepare(self, file: str, module: ModuleType) -> bytes:
        source = super().prepare(file, module)
        vars(module)["__builtins__"] = self._builtins
        self.imports[file] = set()
        self._modules.setdefault(file, set()).add(module.__name__)
        if loading.get() is self and file != self.running:
            # Noted now, in case the import fails.
            self.imports[self.running].add(file)
        return source

    def _import(
        self,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if fromlist and name.startswith(EXAMPLES):
            name = name.removeprefix(EXAMPLES)
        if level:
            name = importlib.util.resolve_name("." * level + name, (globals or {}).get("__package__"))
        for extension in () if level else extensions:
            if (offered := extension.import_module(name, fromlist)) is not None:
                return offered
        top, dot, rest = name.partition(".")
        own_top = top if level else self.name_for(top)
        if not level and top in self._portions:
            child = rest.partition(".")[0] or next(iter(fromlist or ()), "")
            if child and PathFinder.find_spec(child, self._portions[top]) is not None:
                own_top = f"{self.package}.{top}"
        name = own_top + dot + rest
        if not level and own_top == top and top not in _shared:
            return builtins.__import__(name, globals, locals, fromlist or ())
        try:
            module = builtins.__import__(name, globals, locals, fromlist or ())
        except ImportError as error:
            error.msg = str(error).replace(f"{self.package}.", "")
            raise
        finally:
            self._note_import((globals or {}).get("__file__"), name, fromlist or ())
        return module if fromlist else sys.modules[own_top]

    def _note_import(self, importer: str | None, name: str, fromlist: Sequence[str]) -> None:
        if importer not in self.imports:
            return
        parts = name.split(".")
        names = [".".join(parts[: end + 1]) for end in range(len(parts))] + [f"{name}.{item}" for item in fromlist]
        for each in names:
            file = getattr(sys.modules.get(each), "__dict__", {}).get("__file__")
            if file in self.sources:
                self.imports[importer].add(file)

    def name_for(self, top: str) -> str:
        """The name in `sys.modules` of what this folder's files import as `top`."""
        if top in sys.stdlib_module_names or top == "aioflow":
            return top
        if top not in self._names:
            found = self._choose(top)
            if found is None:
                return top
            self._names[top] = found
        return self._names[top]

    def _choose(self, top: str) -> str | None:
        """Installed packages come first, as in Airflow; then the folder; then the host's modules; then the parent."""
        added = self._added()
        sibling = PathFinder.find_spec(top, self.roots())
        if sibling is None:
            return top if top in sys.modules else None
        imported = None if top in _aliases else sys.modules.get(top)
        hosts = getattr(imported, "__spec__", None) or _ordinary_spec(top, added)
        if hosts is not None:
            if _place(hosts) == _place(sibling):
                if imported is None:
                    _shared[top] = self
                return top
            if hosts.origin is None and hosts.submodule_search_locations is not None:
                # As in Python, a real package wins over a bare folder, and bare folders add up.
                if sibling.origin is not None:
                    return f"{self.package}.{top}"
                self._portions[top] = [os.path.join(root, top) for root in self.roots()]
                return top
            near = PathFinder.find_spec(top, added + self._near)
            if near is None or near.origin is None or is_installed(hosts.origin or ""):
                return top
        return f"{self.package}.{top}"

    def _added(self) -> list[str]:
        """The entries that DAG files have put in `sys.path`."""
        if loading.get() is self:
            _added_to_path.update(set(sys.path) - self._path_before)
        return [entry for entry in sys.path if entry in _added_to_path]

    def roots(self) -> list[str]:
        return self._near + self._added() + self._far


def _process_is_ours() -> bool:
    return any(extension.is_installed() for extension in extensions)


def _drop_aliases() -> None:
    if _aliases:
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in _aliases]:
            del sys.modules[name]
        _aliases.clear()


def _ordinary_spec(top: str, leave_out: list[str]) -> ModuleSpec | None:
    for finder in sys.meta_path:
        if not isinstance(finder, _SiblingFinder | _PlainNameFinder):
            path = [entry for entry in sys.path if entry not in leave_out] if finder is PathFinder else None
            if (spec := finder.find_spec(top, path)) is not None:
                return spec
    return None


def _place(spec: ModuleSpec) -> str:
    return os.path.realpath(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))


class _SiblingFinder:
    """Answers only for the names that a namespace has claimed."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if rest and top in _aliases:
            return ModuleSpec(name, _Alias(f"{_aliases[top]}.{rest}"))  # type: ignore[arg-type]
        namespace = _namespaces.get(top) or _shared.get(top)
        if namespace is None:
            return None
        if top in _namespaces and "." not in rest:
            path = sys.modules[top].__path__ = namespace.roots()
        return namespace.adopt(PathFinder.find_spec(name, path))


class _PlainNameFinder:
    """Where the process is ours, `importlib.import_module("common")` and `mock.patch` find siblings too."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if "." in name:
            return None
        if isinstance(active := loading.get(), Namespace):
            candidates = [active]
        else:
            candidates = list(reversed(_namespaces.values())) if _process_is_ours() else []
        for namespace in candidates:
            if (own := namespace.name_for(name)) != name:
                _aliases[name] = own
                return ModuleSpec(name, _Alias(own))  # type: ignore[arg-type]
        return None


class _Alias:
    def __init__(self, target: str) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        target = sys.modules[module.__name__] = importlib.import_module(self.target)
        if isinstance(active := loading.get(), Namespace) and (file := vars(target).get("__file__")) in active.sources:
            active.imports[active.running].add(file)


def host_path() -> list[str]:
    """`sys.path` without what DAG files have added to it."""
    return [entry for entry in sys.path if entry not in _added_to_path]
