"""Operators that call a function in another Python: one that exists, or a virtual environment built for it."""

import ast
import importlib
import inspect
import os
import pickle
import shutil
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from aioflow.connections.services import require
from aioflow.exceptions import AirflowException, AirflowFailException, AirflowSkipException, DagDefinitionError
from aioflow.model.calling import CallsPython
from aioflow.model.host import overridable
from aioflow.model.runtime.context import STORE_KEYS, instance_of
from aioflow.model.runtime.invoke import awaitable, then
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.xcoms import MappedResults
from aioflow.model.settings.connection import get_connection
from aioflow.operators import _environments, _foreign_call
from aioflow.operators.bash import check_exit, command_environment, exit_codes, run_logged, scratch_folder
from aioflow.operators.branch import BranchMixIn

_SERIALIZERS = ("pickle", "cloudpickle", "dill")
_DATA = (type(None), str, int, float, datetime)


class _ForeignPython(CallsPython):
    """Only the function's source crosses over, so it imports what it needs inside its body."""

    def __init__(
        self,
        *,
        serializer: str | None = None,
        use_dill: bool = False,
        string_args: Iterable[str] | None = None,
        skip_on_exit_code: int | Container[int] | None = None,
        env_vars: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        expect_airflow: bool = True,
        show_return_value_in_logs: bool = False,
        **kwargs: Any,
    ) -> None:
        """`expect_airflow` needs no effect: nothing of aioflow's has to be installed in the other Python."""
        self.serializer = serializer or ("dill" if use_dill else "pickle")
        if self.serializer not in _SERIALIZERS:
            raise DagDefinitionError(f"serializer is {serializer!r}. Use one of {', '.join(_SERIALIZERS)}.")
        function = kwargs.get("python_callable")
        if not inspect.isfunction(function) or function.__name__ == "<lambda>" or inspect.isgeneratorfunction(function):
            raise DagDefinitionError(
                f"Task {kwargs.get('task_id')!r} sends its function's source to another Python, which cannot be done "
                f"for {function!r}. Write a plain function with def."
            )
        super().__init__(**kwargs)
        self.string_args = list(string_args or ())
        self.skip_on_exit_code = exit_codes(skip_on_exit_code)
        self.env_vars = env_vars
        self.inherit_env = inherit_env
        self.show_return_value_in_logs = show_return_value_in_logs

    async def interpreter(self, ti: TaskInstance) -> str:
        raise NotImplementedError

    @overridable
    async def execute(self, context: Any) -> Any:
        ti = instance_of(context)
        await context.fetch(self.signature.keywords | (STORE_KEYS if self.signature.takes_any_keyword else set()))
        kwargs = self._portable(self.determine_kwargs(context), context)
        async with scratch_folder(ti.host) as folder:
            await ti.host.to_thread(self._save_call, Path(folder, "call"), kwargs)
            # Beside the operators, the script would import operators/email.py as the standard library's email.
            script = shutil.copy(_foreign_call.__file__, folder)
            argv = [await self.interpreter(ti), "-u", script, folder, self.serializer]
            status, last_line = await run_logged(ti, argv, env=command_environment(ti, self.env_vars, self.inherit_env))
            check_exit("The other Python", status, self.skip_on_exit_code, last_line)
            result = await ti.host.to_thread(self._load_outcome, Path(folder, "outcome"))
        if self.show_return_value_in_logs:
            self.log.info("Returned: %s", result)
        return result

    def _portable(self, kwargs: dict[str, Any], context: Any) -> dict[str, Any]:
        """Leave out the parts of the context that live only in this process, such as `ti`."""
        portable = {}
        for name, value in kwargs.items():
            from_context = name in context and name not in self.op_kwargs and name not in ("params", "templates_dict")
            if not from_context or isinstance(value := context[name], _DATA):
                portable[name] = value
            elif name in self.signature.keywords and name not in self.signature.defaults:
                raise AirflowFailException(
                    f"{self.signature.name} takes {name!r}, which cannot be sent to another Python. "
                    "Pass what it needs as an argument, such as '{{ ti.try_number }}'."
                )
        return portable

    def _save_call(self, path: Path, kwargs: dict[str, Any]) -> None:
        function = inspect.unwrap(self.python_callable)
        call = {
            "source": source_of(function),
            "filename": function.__code__.co_filename,
            "name": function.__code__.co_name,
            "args": list(self.op_args),
            "kwargs": kwargs,
            "string_args": [str(argument) for argument in self.string_args],
        }
        pickler = require(self.serializer, f"serializer={self.serializer!r}", "serializers").Pickler
        with path.open("wb") as file:
            try:
                type("Writer", (pickler,), {"persistent_id": staticmethod(_simplify)})(file, 4).dump(call)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise AirflowFailException(
                    f"An argument of {self.signature.name} cannot be sent to another Python: {error}. "
                    "Pass plain data, or set serializer='cloudpickle'."
                ) from None

    def _load_outcome(self, path: Path) -> Any:
        if not path.exists():
            if self.dag.dialect.exit_zero_succeeds:
                return None
            raise AirflowException(f"{self.signature.name} exited before it returned.")
        try:
            # The task's own code has just written this, in a private folder.
            kind, value = importlib.import_module(self.serializer).loads(path.read_bytes())
        except (ImportError, AttributeError) as error:
            raise AirflowException(
                f"The result of {self.signature.name} needs something that only the other Python has: {error}. "
                "Return plain data."
            ) from None
        if kind == "returned":
            return value
        names, message = value
        for steering in (AirflowSkipException, AirflowFailException):
            if steering.__name__ in names:
                raise steering(message)
        if names[0] == "NameError":
            message += ". The function runs apart from its file, so import and define what it needs inside it."
        raise AirflowException(f"{self.signature.name} raised {names[0]}: {message}")


def _simplify(value: Any) -> tuple[str, Any, str | None] | None:
    """What to send in place of a value whose class the other Python may lack."""
    if isinstance(value, MappedResults):
        return "plain", list(value), None
    if isinstance(value, datetime) and hasattr(value, "in_timezone") and (offset := value.utcoffset()) is not None:
        plain = datetime(*value.timetuple()[:6], value.microsecond, timezone(offset))
        return "moment", plain, getattr(value.tzinfo, "key", None)
    return None


def source_of(function: Callable[..., Any]) -> str:
    """The function without its decorators, on the lines that it has in its file."""
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        raise AirflowFailException(f"The source of {function.__name__} is not in a file. Move it into one.") from None
    # Taking the indentation away would also change strings that span lines.
    opening = "if True:\n" if lines[0][0] in " \t" else "\n"
    tree = ast.parse(opening + "".join(lines))
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    decorators = definition.lineno - 2
    return "\n" * (first + decorators - 2) + opening * (first + decorators > 1) + "".join(lines[decorators:])


class ExternalPythonOperator(_ForeignPython):
    """Calls the function in the interpreter `python`.

    Only the function's source is sent, so it imports what it needs in its body. Arguments and the result cross by
    `pickle`, or by `serializer`. Of the context it gets text, numbers, dates and `params`, but not `ti`.
    """

    template_fields: Collection[str] = (*CallsPython.template_fields, "python")

    def __init__(self, *, python: str | os.PathLike[str], expect_pendulum: bool = False, **kwargs: Any) -> None:
        """Dates arrive as pendulum's where that is installed and as plain ones elsewhere, whatever is expected."""
        super().__init__(**kwargs)
        self.python = python

    async def interpreter(self, ti: TaskInstance) -> str:
        found = shutil.which(os.path.expanduser(self.python))
        if found is None:
            raise AirflowException(f"python={self.python!r} is not a program. Give the path of a bin/python.")
        return found


class PythonVirtualenvOperator(_ForeignPython):
    """Calls the function in a virtual environment that has `requirements`. The environment is built once.

    It is kept in `venv_cache_path`, by default `~/.cache/aioflow/environments`: pin versions, or delete that folder to
    get newer ones. The function is called as in `ExternalPythonOperator`.
    """

    template_fields: Collection[str] = (
        *CallsPython.template_fields,
        "requirements",
        "index_urls",
        "index_urls_from_connection_ids",
        "venv_cache_path",
    )
    template_ext: Sequence[str] = (".txt",)

    def __init__(
        self,
        *,
        requirements: str | Iterable[str] | None = None,
        python_version: str | None = None,
        system_site_packages: bool = True,
        pip_install_options: Sequence[str] | None = None,
        index_urls: str | Collection[str] | None = None,
        index_urls_from_connection_ids: str | Collection[str] | None = None,
        venv_cache_path: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(python_version, float):
            raise DagDefinitionError(f"python_version={python_version} is ambiguous as a number. Put it in quotes.")
        super().__init__(**kwargs)
        self.requirements = sorted(requirements) if isinstance(requirements, set) else requirements
        self.python_version = python_version
        self.system_site_packages = system_site_packages
        self.pip_install_options = pip_install_options
        self.index_urls = index_urls
        self.index_urls_from_connection_ids = index_urls_from_connection_ids
        self.venv_cache_path = venv_cache_path

    async def interpreter(self, ti: TaskInstance) -> str:
        python = _environments.find_python(self.python_version)
        requirements = _listed(self.requirements) + [self.serializer] * (self.serializer != "pickle")
        recipe = _environments.Recipe(
            python,
            "\n".join(requirements),
            self.system_site_packages,
            _listed(self.pip_install_options),
            self._indexes(),
        )
        return await _environments.python_of(ti, recipe, Path(self.venv_cache_path or _environments.default_cache()))

    def _indexes(self) -> dict[str, str]:
        urls = _listed(self.index_urls) + [_index_url(name) for name in _listed(self.index_urls_from_connection_ids)]
        if urls:
            return {"PIP_INDEX_URL": urls[0], "PIP_EXTRA_INDEX_URL": " ".join(urls[1:])}
        return {} if self.index_urls is None else {"PIP_NO_INDEX": "1"}


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else [str(item) for item in value or ()]


def _index_url(conn_id: str) -> str:
    connection = get_connection(conn_id)
    url = urlsplit(connection.host or "")
    if not url.netloc:
        raise AirflowException(f"The host of connection {conn_id!r} must be the index's URL, with https://.")
    login = ":".join(quote(part, safe="") for part in (connection.login, connection.password) if part)
    return url._replace(netloc=f"{login}@{url.netloc}" if login else url.netloc).geturl()


class _Branching(BranchMixIn):
    @awaitable
    def execute(self, context: Any) -> Any:
        return then(super().execute(context), partial(self.do_branch, context))  # type: ignore[misc]


class BranchExternalPythonOperator(_Branching, ExternalPythonOperator):
    """The function returns the ids of the children to follow."""


class BranchPythonVirtualenvOperator(_Branching, PythonVirtualenvOperator):
    """The function returns the ids of the children to follow."""
