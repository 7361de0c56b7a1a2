"""Messages to a run, as its tasks see them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aioflow.exceptions import AirflowFailException

MOST_NAMES = 100
# Of a message's payload or a published value, as stored text.
MOST_BYTES = 4 * 2**20


@dataclass(frozen=True, slots=True)
class Message:
    """What `run.post(name, payload)` added to a run."""

    name: str
    payload: Any = None


def checked_names(names: Iterable[Any]) -> list[str]:
    """The names that a task waits for, each once."""
    given = list(names)
    if not 0 < len(given) <= MOST_NAMES:
        raise AirflowFailException(f"Name from 1 to {MOST_NAMES} messages to wait for, not {len(given):,}.")
    for name in given:
        if not isinstance(name, str) or not 0 < len(name) <= 250 or not name.isprintable():
            raise AirflowFailException(
                f"Nothing could post a message named {name!r:.80}. A name is printable text of 1 to 250 characters."
            )
    return list(dict.fromkeys(given))


def describe(names: Sequence[str]) -> str:
    return f"a message named {' or '.join(map(repr, names))}"
