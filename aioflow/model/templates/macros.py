"""`macros` in templates, and the date filters.

Besides these functions, `macros` has `datetime`, `timedelta`, `dateutil`, `json`, `random`, `time`, `uuid` and `yaml`.
The added filters are `ds`, `ds_nodash`, `ts`, `ts_nodash`, `ts_nodash_with_tz` and `quote`.
"""

# `X as X` marks what is imported only for templates to use.
import json as json
import sys
import time as time
import uuid as uuid
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from functools import lru_cache
from random import random as random
from typing import Any

from aioflow.exceptions import MissingExtra

# A run's tasks all read the same few dates, and parsing one costs as much as the rest of a template.
_parsed = lru_cache(maxsize=256)(datetime.strptime)


def __getattr__(name: str) -> Any:
    if name == "yaml":
        import yaml

        return yaml
    if name != "dateutil":
        raise AttributeError(f"There is no macros.{name}. Add your own with DAG(user_defined_macros=...).")
    import dateutil.parser
    import dateutil.relativedelta
    import dateutil.rrule
    import dateutil.tz

    return dateutil


def ds_add(ds: str, days: int) -> str:
    """Move a YYYY-MM-DD date by a number of days."""
    return (_parsed(str(ds), "%Y-%m-%d") + timedelta(days)).date().isoformat() if days else str(ds)


def ds_format(ds: str, input_format: str, output_format: str) -> str:
    """Read a date in one `strftime` format, and write it in another."""
    return _parsed(str(ds), input_format).strftime(output_format)


def ds_format_locale(ds: str, input_format: str, output_format: str, locale: Any = None) -> str:
    """`output_format` is Babel's, such as "EEEE d MMMM yyyy". The locale is the system's unless given, or en_US."""
    try:
        from babel.dates import LC_TIME, format_datetime
    except ImportError as error:
        raise MissingExtra("macros.ds_format_locale", "babel") from error
    return str(format_datetime(_parsed(str(ds), input_format), output_format, locale=locale or LC_TIME or "en_US"))


def datetime_diff_for_humans(dt: datetime, since: datetime | None = None) -> str:
    """The time from `since`, or from now, in words."""
    import pendulum

    return pendulum.instance(dt).diff_for_humans(pendulum.instance(since) if since else None)


def _formatter(pattern: str) -> Callable[[date | None], str | None]:
    return lambda value: None if value is None else value.strftime(pattern)


DATE_FILTERS: dict[str, Callable[[Any], str | None]] = {
    "ds": _formatter("%Y-%m-%d"),
    "ds_nodash": _formatter("%Y%m%d"),
    "ts": lambda value: None if value is None else value.isoformat(),
    "ts_nodash": _formatter("%Y%m%dT%H%M%S"),
    "ts_nodash_with_tz": lambda value: (
        None if value is None else value.isoformat().replace("-", "", 2).replace(":", "")
    ),
}


class Extended:
    """This module, with each plugin's macros under the plugin's name."""

    def __init__(self, plugins: Mapping[str, Any]) -> None:
        vars(self).update(plugins)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules[__name__], name)
