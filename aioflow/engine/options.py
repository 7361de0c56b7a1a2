"""An engine's settings. Each plain one has one name as an argument, a flag and an `AIOFLOW_*` variable."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from aioflow.exceptions import InvalidRequest

T = TypeVar("T")

DEFAULT_HOME = ".aioflow"
DEFAULT_LEASE = 15.0
_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass
class Options:
    home: Path
    database: str | None
    parallelism: int
    grace: float
    trust_conf: bool
    airflow_version: str | None
    base_url: str
    resources: Mapping[str, Any] = field(default_factory=dict)
    secrets: Callable[[str, str], str | None] | None = None
    lease: float = DEFAULT_LEASE
    lead: bool = True
    alone: bool = False
    echo: Callable[[str, int, str], None] | None = None


def setting(name: str, given: Any, default: T, parse: Callable[[Any], T]) -> T:
    """The argument, else the environment variable, else the default."""
    variable = f"AIOFLOW_{name.upper()}"
    value = given if given is not None else os.environ.get(variable, "").strip() or None
    if value is None:
        return default
    try:
        return parse(value)
    except (TypeError, ValueError) as error:
        source = name if given is not None else variable
        raise InvalidRequest(f"The setting {source} cannot be {value!r}: {error}.") from None


def home_of(given: str | os.PathLike[str] | None) -> Path:
    return setting("home", given, Path(DEFAULT_HOME), Path).expanduser().absolute()


def count(value: Any) -> int:
    if not str(value).isdigit() or int(value) < 1:
        raise ValueError("give a whole number, 1 or more")
    return int(value)


def seconds(value: Any) -> float:
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except ValueError:
        number = -1
    if not number >= 0:
        raise ValueError("give a number of seconds, 0 or more")
    return number


def flag(value: Any) -> bool:
    if str(value).lower() not in _FLAGS:
        raise ValueError("give true or false")
    return _FLAGS[str(value).lower()]
