"""Checking the names that commands are given."""

from collections.abc import Callable, Mapping

from aioflow.exceptions import EditConflict, InvalidRequest
from aioflow.model.support.names import hint


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 250 or not name.isprintable():
        raise InvalidRequest(f"A {what} must be printable text of 1 to 250 characters, not {name!r:.80}.")


def suggest(name: str, known: list[str]) -> str:
    if close := hint(name, known):
        return close.lstrip()
    return f"There are: {', '.join(known[:10])}{', ...' if known[10:] else ''}." if known else "There are none."


def check_unchanged(noun: str, expected: Mapping[str, object] | None, present: Callable[[str], object]) -> None:
    for name, value in (expected or {}).items():
        if present(name) != value:
            raise EditConflict(
                f"Someone else has changed the {noun} {name!r} since you read it. Nothing was saved. "
                "Open it again, and repeat your change."
            )
