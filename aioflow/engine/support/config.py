"""An engine's settings. Each plain one has one name as an argument, a flag and an `AIOFLOW_*` variable."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, urlsplit

from aioflow.exceptions import EngineStopped, InvalidRequest
from aioflow.store.database import DEFAULT_LEASE

T = TypeVar("T")

DEFAULT_HOME = ".aioflow"
DEFAULT_CALLBACK_TIMEOUT = 600.0
_UNITS = {
    "s second seconds": 1,
    "min minute minutes": 60,
    "h hour hours": 3600,
    "d day days": 86400,
    "w week weeks": 604800,
}
_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class Cluster(NamedTuple):
    """Where a queue's tasks run: a Dask scheduler, and what each task takes of a worker."""

    address: str
    resources: dict[str, float]


@dataclass
class Config:
    home: Path
    database: str | None
    parallelism: int
    grace: float
    trust_conf: bool
    airflow_version: str | None
    base_url: str
    resources: Mapping[str, Any] = field(default_factory=dict)
    secrets: Callable[[str, str], str | None] | None = None
    queues: Mapping[str, Cluster] = field(default_factory=dict)
    workers: int | None = None
    lease: float = DEFAULT_LEASE
    callback_timeout: float = DEFAULT_CALLBACK_TIMEOUT
    retain: float | None = None
    on_death: Callable[[EngineStopped], object] | None = None
    lead: bool = True
    work: bool | frozenset[str] | None = None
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
    home = setting("home", given, Path(DEFAULT_HOME), Path)
    try:
        return home.expanduser().absolute()
    except RuntimeError:
        raise InvalidRequest(f"The home {home} is under an unknown user's folder. Give its whole path.") from None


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


def clusters(value: Any) -> dict[str, Cluster]:
    """A mapping from queue to URL, or the same as text: `gpu=tcp://dask:8786?GPU=1,heavy=tcp://dask:8786`."""
    if isinstance(value, str):
        value = [entry.partition("=")[::2] for entry in value.split(",") if entry.strip()]
    found = {}
    for name, url in dict(value).items():
        parts = urlsplit(str(url).strip())
        if not name.strip() or not parts.scheme or not parts.netloc:
            raise ValueError("give each queue the address of a Dask scheduler, as in gpu=tcp://dask:8786?GPU=1")
        resources = {key: float(amount or 0) for key, amount in parse_qsl(parts.query, keep_blank_values=True)}
        if not all(amount > 0 for amount in resources.values()):
            raise ValueError("give each resource an amount above 0, as in ?GPU=1")
        found[name.strip()] = Cluster(parts._replace(query="").geturl(), resources)
    return found


def period(value: Any) -> float:
    """Seconds, or text with a unit. A bare number in text is refused, since "30" is seldom meant as seconds."""
    if not isinstance(value, str):
        return seconds(value)
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", value.strip().lower())
    unit = found and next((size for names, size in _UNITS.items() if found[2] in names.split()), None)
    if not found or not unit:
        raise ValueError("give a number with a unit, such as 30d, 12h or 90min")
    return float(found[1]) * unit


def retention(value: Any) -> float:
    """A period that decides what is deleted. Whoever writes 30 means days, so a number needs its unit, except 0."""
    return period(value if isinstance(value, timedelta) or value == 0 else str(value))


def address(value: Any) -> str:
    parts = urlsplit(str(value))
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("give a whole address, such as https://flows.example.com")
    return str(value).rstrip("/")


def flag(value: Any) -> bool:
    if str(value).lower() not in _FLAGS:
        raise ValueError("give true or false")
    return _FLAGS[str(value).lower()]


def flag_or_queues(value: Any) -> bool | frozenset[str]:
    """True, false, or the names of queues, which in text have commas between."""
    if isinstance(value, str | int) and str(value).lower() in _FLAGS:
        return flag(value)
    names = value.split(",") if isinstance(value, str) else list(value) if isinstance(value, Iterable) else []
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError("give true, false, or the names of the queues whose tasks it runs")
    return frozenset(name.strip() for name in names)
