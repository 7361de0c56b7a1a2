"""A package's names that are imported when first used."""

import dis
import functools
import sys
from collections.abc import Callable
from typing import Any

from aioflow.model.support.importing import load


def lazy_function(path: str) -> Callable[..., Any]:
    """The function at "module:name", imported when it is first called."""
    return lambda *args, **kwargs: load(path)(*args, **kwargs)


def lazy_exports() -> Callable[[str], Any]:
    """The calling package's `__getattr__`, which offers the names that it imports under `if TYPE_CHECKING`."""
    caller = sys._getframe(1)
    code, imported, package = caller.f_code, set(caller.f_globals), caller.f_globals["__name__"]

    @functools.cache
    def paths() -> dict[str, str]:
        # Read from the compiled code, since an application may be shipped without its source.
        found, module = {}, ""
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                module = step.argval
            # pytest adds an import of its own to the modules of a package that has a plugin.
            elif step.opname == "IMPORT_FROM" and step.argval not in imported and not module.startswith("_pytest"):
                found[step.argval] = f"{module}:{step.argval}"
        return found

    def find(name: str) -> Any:
        if name == "__all__":
            return list(paths())
        if name not in paths():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return load(paths()[name])

    return find
