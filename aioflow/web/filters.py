"""Airflow's filters and orders, which go by the names of query parameters."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import Field

from aioflow.store.conditions import Condition
from aioflow.store.records import timestamp
from aioflow.web.wire import Paging, Search

T = TypeVar("T")

_TESTS: dict[str, Any] = {"gte": ">=", "gt": ">", "lte": "<=", "lt": "<", "prefix_pattern": "starts", "pattern": "like"}
TIMES = {
    "logical_date": "logical_date",
    "run_after": "run_after",
    "start_date": "started_at",
    "end_date": "ended_at",
    "updated_at": "updated_at",
    "duration": "duration",
}
"""From Airflow's names to the store's."""

Pattern = Annotated[Search | None, Field(description="Found anywhere, in any case. `%` and `_` are wild; `|` is or.")]
Labels = Annotated[list[str], Field(max_length=32, description="NAME=VALUE. A run must have all that are given.")]
Scan = Annotated[
    str | None,
    Field(
        max_length=4000,
        description="`start`, or the last reply's `next_scan`. It tests only the next 5,000 entries, and `offset` and "
        "the total are of the matches among those. For runs, waits and schedules, `named` tests a few whose ids begin "
        "with a word of the search.",
    ),
]
Seconds = Annotated[float | None, Field(allow_inf_nan=False)]


class Ranges(Paging):
    logical_date_gte: datetime | None = None
    logical_date_gt: datetime | None = None
    logical_date_lte: datetime | None = None
    logical_date_lt: datetime | None = None
    run_after_gte: datetime | None = None
    run_after_gt: datetime | None = None
    run_after_lte: datetime | None = None
    run_after_lt: datetime | None = None
    start_date_gte: datetime | None = None
    start_date_gt: datetime | None = None
    start_date_lte: datetime | None = None
    start_date_lt: datetime | None = None
    end_date_gte: datetime | None = None
    end_date_gt: datetime | None = None
    end_date_lte: datetime | None = None
    end_date_lt: datetime | None = None
    updated_at_gte: datetime | None = None
    updated_at_gt: datetime | None = None
    updated_at_lte: datetime | None = None
    updated_at_lt: datetime | None = None
    duration_gte: Seconds = None
    duration_gt: Seconds = None
    duration_lte: Seconds = None
    duration_lt: Seconds = None


def order_by(fields: Iterable[str], default: str) -> Any:
    """The field of a filter. It may be repeated, and a "-" descends."""
    return Field([default], max_length=10, description=f"{', '.join(fields)}; `-` before one descends.")


def conditions(asked: Paging, fields: Mapping[str, str]) -> list[Condition]:
    """Those that were given for these fields, such as `start_date_gte` and `run_id_pattern`."""
    found = []
    for name, ours in fields.items():
        for ending, test in _TESTS.items():
            value = getattr(asked, f"{name}_{ending}", None)
            if isinstance(value, datetime):
                # Replies give times to the microsecond, and such a time must match what it was rounded from.
                value = timestamp(value) + (5e-7 if test in (">", "<=") else -5e-7)
            if value is not None:
                found.append(Condition(ours, test, value))
    return found


def ordering(asked: Iterable[str], fields: Mapping[str, str]) -> list[str]:
    for name in asked:
        if name.removeprefix("-") not in fields:
            raise HTTPException(422, f"query.order_by: {name!r} is not one of {', '.join(fields)}.")
    return ["-" * name.startswith("-") + fields[name.removeprefix("-")] for name in asked]


def chosen(items: Iterable[T], wanted: Iterable[Condition], order: list[str], read: Callable[[T, str], Any]) -> list[T]:
    """Filter and sort in memory. What has no value comes first, as in the store."""
    found = [item for item in items if all(each.holds_for(read(item, each.field)) for each in wanted)]
    for name in reversed(order):
        field = name.removeprefix("-")
        found.sort(key=lambda item: (0,) if (value := read(item, field)) is None else (1, value), reverse=name != field)
    return found


def has_words(search: str, *texts: str | None) -> bool:
    text = " ".join(filter(None, texts)).lower()
    return all(word in text for word in search.lower().split())


def refuse_paging(request: Request, noun: str) -> None:
    for name in "limit", "offset", "scan":
        if name in request.query_params:
            raise HTTPException(
                422, f"query.{name}: This changes every {noun} that matches. Narrow the filters instead."
            )
