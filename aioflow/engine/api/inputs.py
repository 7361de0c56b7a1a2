"""What callers hand to the engine, checked and turned into stored text."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from aioflow.engine.runs.names import check_name
from aioflow.engine.support.clock import Clock
from aioflow.engine.support.config import period
from aioflow.exceptions import InvalidRequest
from aioflow.model.values.inputs import Conf as Conf
from aioflow.model.values.inputs import encode_conf as encode_conf
from aioflow.model.values.inputs import encode_input as encode_input
from aioflow.model.values.inputs import id_of as id_of
from aioflow.store.records import timestamp

MOST_LABELS = 32
# A longer one is likely to be a timestamp.
_LONGEST_DELAY = 30 * 365 * 86400


Labels = Mapping[str, str]
RunAfter = datetime | str | timedelta | float
"""A time, or a duration from now. Text is an ISO time, or a period such as "3d"."""


def checked_labels(labels: Any) -> dict[str, str]:
    if not isinstance(labels, Mapping) or len(labels) > MOST_LABELS:
        raise InvalidRequest(
            f'labels must be a dict of up to {MOST_LABELS} texts, such as {{"customer": "c7"}}, '
            f"not {reprlib.repr(labels):.80}."
        )
    for name, value in labels.items():
        check_name("label's name", name)
        if "=" in name:
            raise InvalidRequest(f"The label {name!r} could not be written as NAME=VALUE. Name it without the `=`.")
        check_name(f"value of the label {name!r}", value)
    return dict(labels)


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    """From texts such as `customer=c7`."""
    labels: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals or labels.setdefault(name, value) != value:
            raise InvalidRequest(f"The label {pair!r:.80} will not do. Write NAME=VALUE, with each name once.")
    return labels


def trigger_options(labels: Labels | None, run_after: RunAfter | None, clock: Clock) -> dict[str, Any]:
    """The command's arguments for those that are given."""
    options: dict[str, Any] = {} if labels is None else {"labels": checked_labels(labels)}
    if run_after is not None:
        options["run_after"] = _due(run_after, clock.now())
    return options


def _due(run_after: Any, now: float) -> float:
    if isinstance(run_after, str) and re.fullmatch(r"[\d.]+ ?[a-z]+", run_after):
        try:
            run_after = period(run_after)
        except ValueError as error:
            raise InvalidRequest(f"run_after cannot be {run_after!r:.80}: {error}.") from None
    if isinstance(run_after, datetime | str):
        return timestamp(run_after, "run_after")
    seconds = run_after.total_seconds() if isinstance(run_after, timedelta) else run_after
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not abs(seconds) < _LONGEST_DELAY:
        raise InvalidRequest(
            f"run_after cannot be {run_after!r:.80}. Give a datetime, or a timedelta or seconds of under 30 years."
        )
    return now + seconds
