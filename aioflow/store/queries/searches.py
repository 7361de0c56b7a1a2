"""What the searches of runs, waits and requests share.

Finding a word anywhere in a million ids means reading them all. A quick search reads a window of rows in full, and
finds the others through indexes, by how an id begins or how the part from its first digit on begins.
"""

import json
from collections.abc import Iterator, Sequence
from string import ascii_letters

from aioflow.store.database import Query, storable
from aioflow.store.pages import Where

WINDOW = 10_000
HAS_LABEL = "EXISTS (SELECT 1 FROM run_labels AS other"
# How many rows a quick search takes from an index for each word, and how many of its words it looks up so.
_BY_INDEX, _WORDS = 500, 3
# The indexes `runs_by_number` and `waits_by_number` are made with these same characters.
_BEFORE_NUMBER = f"{ascii_letters}_-./:@#=+~ "
_LAST_CHARACTER = "\U0010ffff"


def add_words(where: Where, words: Sequence[str], *columns: str, has_json: bool = False) -> None:
    """Each must be somewhere in one of the columns, in any case."""
    text = " || ' ' || ".join(columns)
    for word in words:
        # The stores lower only ASCII letters, so the others are tried in each of their usual cases.
        cases = _cases(word)
        cases += [json.dumps(case)[1:-1] for case in cases if has_json]
        where.contains(f"lower({text})", *dict.fromkeys(case.encode().lower().decode() for case in cases))


def add_labels(where: Where, keys: Sequence[str], run: str = "runs.key") -> None:
    for key in keys:
        where.add(f"{HAS_LABEL} WHERE other.run = {run} AND other.label = ?)", key)


def by_number(select: str, column: str, words: Sequence[str]) -> Iterator[Query]:
    number = f"ltrim({column}, '{_BEFORE_NUMBER}')"
    starts = {case.lstrip(_BEFORE_NUMBER) for word in words[:_WORDS] for case in _cases(word)}
    for start in sorted(filter(None, starts)):
        sql = f"{select} WHERE {number} >= ? AND {number} < ? ORDER BY {number} LIMIT {_BY_INDEX}"
        yield sql, (start, start + _LAST_CHARACTER)


def runs_named(words: Sequence[str], dag_id: str | None) -> Iterator[Query]:
    """Queries for the keys of runs."""
    yield from by_number("SELECT key FROM runs", "run_id", words)
    # The index of ids begins with the DAG. Without OFFSET, PostgreSQL would rather read it all.
    of_dag = "SELECT dag_id FROM dags" + (" WHERE dag_id = ?" if dag_id else "")
    named = "SELECT 1 FROM runs WHERE runs.dag_id = dags.dag_id AND run_id >= ? AND run_id < ? LIMIT 1 OFFSET 0"
    sql = f"SELECT key FROM runs WHERE dag_id IN ({of_dag} {'AND' if dag_id else 'WHERE'} EXISTS ({named}))"
    for start in sorted({case for word in words[:_WORDS] for case in (storable(word), storable(word).lower())}):
        bounds = start, start + _LAST_CHARACTER
        yield f"{sql} AND run_id >= ? AND run_id < ? LIMIT {_BY_INDEX}", (*filter(None, [dag_id]), *bounds, *bounds)


def _cases(word: str) -> list[str]:
    return [storable(case) for case in (word, word.lower(), word.upper(), word.capitalize())]
