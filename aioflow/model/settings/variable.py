"""Variables: named text that DAG files and tasks read."""

import json
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

from aioflow.exceptions import AirflowNotFoundException, EngineStopped, InvalidRequest
from aioflow.model.host import current_host, current_secrets, dual
from aioflow.model.settings.connection import from_environment
from aioflow.model.settings.secrets_backend import fetch, from_backend
from aioflow.secrets import masking

ENV_PREFIXES = ("AIOFLOW_VAR_", "AIRFLOW_VAR_")
_NO_DEFAULT: Any = object()


class ErrorType(Enum):
    """The reasons that Airflow 3 files look for in `error.error.error`."""

    VARIABLE_NOT_FOUND = "VARIABLE_NOT_FOUND"
    CONNECTION_NOT_FOUND = "CONNECTION_NOT_FOUND"


class AirflowRuntimeError(Exception):
    """What Airflow 3 files catch for a missing variable."""


class VariableNotJson(InvalidRequest, json.JSONDecodeError):
    """It holds no `doc`, since that may be a secret."""

    def __init__(self, message: str, *_: Any) -> None:
        json.JSONDecodeError.__init__(self, message, "", 0)
        self.args = (message,)


class VariableNotFound(AirflowNotFoundException, KeyError, AirflowRuntimeError):
    """A `KeyError`, because that is what Airflow 2 files catch."""

    error = SimpleNamespace(error=ErrorType.VARIABLE_NOT_FOUND)

    def __str__(self) -> str:
        return str(self.args[0])


def register_variable(key: str, value: str) -> None:
    """Mask the value if its name is sensitive, and so the sensitive fields of a JSON value."""
    sensitive = masking.is_sensitive(key)
    masking.register_fields(value, sensitive)
    if value.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            data = json.loads(value)
            masking.register_fields(data, sensitive and not isinstance(data, dict))


def _backends_variable(backend: Any, key: str) -> str | None:
    value = backend.get_variable(key=key)
    return value if isinstance(value, str | None) else json.dumps(value)


class Variable:
    """Named text. It comes from the same sources as `get_connection`, with `AIOFLOW_VAR_NAME` in the environment.

    Reads wait only for a secrets back end. Writes are awaited in `async def` code and block elsewhere.
    """

    @classmethod
    def get(
        cls, key: str, default_var: Any = _NO_DEFAULT, deserialize_json: bool = False, *, default: Any = _NO_DEFAULT
    ) -> Any:
        """The value, or `default`. With neither, it raises a `KeyError`."""
        value = from_backend(_backends_variable, key)
        if value is None:
            value = from_environment(ENV_PREFIXES, key)
        if value is None and (source := current_secrets()) is not None:
            value = source.variable(key)
        if value is None:
            fallback = default if default_var is _NO_DEFAULT else default_var
            if fallback is _NO_DEFAULT:
                raise VariableNotFound(
                    f"The variable {key!r} does not exist. Add it with `aioflow variables set {key} VALUE`, "
                    f"set {ENV_PREFIXES[0]}{key.upper()}, or give a default."
                )
            return fallback
        register_variable(key, value)
        if not deserialize_json:
            return value
        try:
            return json.loads(value)
        except ValueError as error:
            raise VariableNotJson(f"The variable {key!r} was read as JSON, but is not JSON: {error}.") from None

    @classmethod
    async def aget(cls, key: str, default: Any = _NO_DEFAULT, deserialize_json: bool = False) -> Any:
        """`get` that leaves the loop free while a secrets back end answers."""
        await fetch(_backends_variable, key)
        return cls.get(key, default, deserialize_json)

    @classmethod
    @dual
    async def set(cls, key: str, value: Any, description: str | None = None, serialize_json: bool = False) -> None:
        """Store a value from a running task."""
        await _store(key, value, description, serialize_json)

    @classmethod
    @dual
    async def update(cls, key: str, value: Any, serialize_json: bool = False) -> None:
        """Change a variable that must exist already."""
        await cls.aget(key)
        await _store(key, value, None, serialize_json)

    @classmethod
    @dual
    async def setdefault(
        cls, key: str, default: Any, description: str | None = None, deserialize_json: bool = False
    ) -> Any:
        """The value. If there is none, `default` is stored and returned."""
        try:
            return await cls.aget(key, deserialize_json=deserialize_json)
        except VariableNotFound:
            if default is None:
                raise InvalidRequest(f"The variable {key!r} does not exist, and None is no value to give it.") from None
            await _store(key, default, description, deserialize_json)
            return default

    @classmethod
    @dual
    async def delete(cls, key: str) -> int:
        """Gives how many were deleted: 1 or 0."""
        with suppress(AirflowNotFoundException):
            return int(bool(await _request("delete_variable", key=key)))
        return 0


async def _store(key: str, value: Any, description: str | None, as_json: bool) -> None:
    text = json.dumps(value, indent=2) if as_json else str(value)
    register_variable(key, text)
    await _request("set_variable", key=key, value=text, description=description)


async def _request(command: str, **arguments: Any) -> Any:
    if (host := current_host()) is not None:
        return await host.request(command, **arguments)
    if (write := getattr(current_secrets(), "write_variable", None)) is not None:
        existed = command == "delete_variable" and Variable.get(arguments["key"], None) is not None
        write(**arguments)
        return existed
    else:
        raise EngineStopped(
            f"The variable {arguments['key']!r} can be changed only while a task runs or a DAG file loads. "
            "Elsewhere use `engine.set_variable` or `aioflow variables set`."
        )
