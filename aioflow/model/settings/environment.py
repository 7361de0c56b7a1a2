"""Secrets in the process's environment, which a task can print without ever asking for them."""

import os
from contextlib import suppress

from aioflow.exceptions import InvalidRequest
from aioflow.model.settings import connection, variable
from aioflow.secrets import masking as secrets
from aioflow.secrets.vault import KEY_VARIABLE


def defined(prefixes: tuple[str, ...]) -> dict[str, str]:
    """The connections or variables in the environment, by lower-case name. An earlier prefix wins."""
    names = [name for name in os.environ if name.startswith(prefixes)]
    return {
        name.removeprefix(prefix).lower(): os.environ[name]
        for prefix in reversed(prefixes)
        for name in names
        if name.startswith(prefix)
    }


def register_environment() -> None:
    for name in (KEY_VARIABLE, "AIOFLOW_TOKEN"):
        secrets.register(os.environ.get(name))
    for prefix in variable.ENV_PREFIXES:
        for key, value in defined((prefix,)).items():
            variable.register_variable(key, value)
    for prefix in connection.ENV_PREFIXES:
        for conn_id, text in defined((prefix,)).items():
            # A malformed one fails the task that uses it, and nothing else.
            with suppress(InvalidRequest):
                connection.Connection.parse(conn_id, text).register_secrets()
