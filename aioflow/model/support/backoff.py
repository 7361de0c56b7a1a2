"""Exponential back-off."""

import time
from collections.abc import Callable
from contextlib import suppress


def backoff(repeats: int, first: float, longest: float, factor: float = 2.0) -> float:
    """The pause, in seconds, that follows `repeats` earlier ones."""
    try:
        return min(first * factor ** min(repeats, 64), longest)
    except OverflowError:
        return longest if first else 0.0


def seconds_to_wait(retry_after: str, now: Callable[[], float] = time.time) -> float | None:
    """What a `Retry-After` header asks for, as a number or as an HTTP date."""
    from email.utils import parsedate_to_datetime

    if retry_after.strip().isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - now())
    return None
