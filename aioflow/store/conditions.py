"""Further filters and orders of a listing, for SQL and for records that are already in memory."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from aioflow.exceptions import InvalidRequest
from aioflow.store.database import marks
from aioflow.store.pages import Where

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Condition(NamedTuple):
    """No condition holds for a time that has not been set. Times are seconds since the epoch.

    It is for the `conditions` of a listing. The tests are `>=`, `>`, `<=`, `<`, `in`, `like` and `starts`.
    """

    field: str
    test: Literal[">=", ">", "<=", "<", "in", "like", "starts"]
    """`like` finds its pattern anywhere, in any case, with `%` and `_` as in SQL. `|` parts patterns, and prefixes."""
    value: Any

    def holds_for(self, value: Any) -> bool:
        if self.test == "in":
            return value in self.value
        if self.test == "starts":
            return bool(value.startswith(self._choices()))
        if self.test == "like":
            return any(_is_like(value.lower(), pattern.lower()) for pattern in self._choices())
        return value is not None and bool(_COMPARISONS[self.test](value, self.value))

    def add_to(self, where: Where, columns: Mapping[str, str]) -> None:
        column = _column(self.field, columns)
        if self.test == "in":
            where.add(f"{column} IN ({marks(list(self.value))})" if self.value else "1 = 0", *self.value)
        elif self.test == "starts":
            prefixes = self._choices()
            where.add(f"({' OR '.join(f'substr({column}, 1, {len(each)}) = ?' for each in prefixes)})", *prefixes)
        elif self.test == "like":
            patterns = [f"%{pattern.replace('!', '!!')}%" for pattern in self._choices()]
            either = " OR ".join([f"lower({column}) LIKE lower(?) ESCAPE '!'"] * len(patterns))
            where.add(f"({either})", *patterns)
        elif self.test in _COMPARISONS:
            where.add(f"{column} {self.test} ?", self.value)
        else:
            raise InvalidRequest(f"{self.test!r} is no test. Use in, like, starts, {', '.join(_COMPARISONS)}.")

    def _choices(self) -> tuple[str, ...]:
        return ("",) if self.value == "~" else tuple(filter(None, map(str.strip, self.value.split("|")))) or ("",)


def _is_like(text: str, pattern: str) -> bool:
    """Piece by piece, since one expression with many `.*` could take for ever."""
    at = 0
    for piece in pattern.split("%"):
        if (found := re.compile(re.escape(piece).replace("_", "."), re.DOTALL).search(text, at)) is None:
            return False
        at = found.end()
    return True


def order_sql(order: Sequence[str], columns: Mapping[str, str], *ties: str) -> str:
    """Each of `order` is a field, after a "-" to descend. `ties` are columns, and go the way of the first."""
    ways: dict[str, str] = {}
    for field in order:
        # The stores disagree on where NULL goes.
        column = re.sub(r"^nullif\((.*), 0\)$", r"\1", _column(field.removeprefix("-"), columns))
        ways.setdefault(column, " DESC" if field.startswith("-") else "")
    for column in ties:
        ways.setdefault(column, " DESC" if order[0].startswith("-") else "")
    return ", ".join(column + way for column, way in ways.items())


def _column(field: str, columns: Mapping[str, str]) -> str:
    if field not in columns:
        raise InvalidRequest(f"There is no {field!r} to go by. There are: {', '.join(columns)}.")
    return columns[field]
