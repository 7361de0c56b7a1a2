"""What the searches of runs, waits and requests share.

Finding a word anywhere in a million ids means reading them all. A quick search reads a window of rows in full, and
finds the others through indexes, by how an id begins or how the part from its first digit on begins.

An index of trigrams would add dozens of entries to each new run, and PostgreSQL's needs an extension.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from string import ascii_letters

from aioflow.store.database import Query, storable
from aioflow.store.pages import Where
from aioflow.store.queries.base import Queries

WINDOW = 10_000
HAS_LABEL = "EXISTS (SELECT 1 FROM run_labels AS other"
# How many rows a quick search takes from an index for each word, and how many of its words it looks up so.
_BY_INDEX, _WORDS = 500, 3
_DAGS = 50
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


async def runs_named(store: Queries, words: Sequence[str], dag_id: str | None) -> list[int]:
    """The keys of runs."""
    reads = [*by_number("SELECT key FROM runs", "run_id", words)]
    named = "run_id >= ? AND run_id < ? ORDER BY run_id LIMIT"
    for start in sorted({case for word in words[:_WORDS] for case in (storable(word), storable(word).lower())}):
        # The index of ids begins with the DAG, so each DAG takes a look of its own.
        where = Where()
        where.add("dag_id = ?", dag_id)
        first = f"(SELECT run_id FROM runs WHERE runs.dag_id = dags.dag_id AND {named} 1)"
        where.add(f"{first} IS NOT NULL", start, end := start + _LAST_CHARACTER)
        dags = await store.rows(f"SELECT dag_id FROM dags {where.sql} ORDER BY dag_id LIMIT {_DAGS}", *where.values)
        sql = f"SELECT key FROM runs WHERE dag_id = ? AND {named} ?"
        reads += [(sql, (name, start, end, _BY_INDEX // len(dags))) for (name,) in dags]
    return await keys_of(store, reads)


async def keys_of(store: Queries, reads: Sequence[Query]) -> list[int]:
    return [key for rows in await store.database.read(reads) for (key,) in rows] if reads else []


def in_pieces(keys: Collection[int]) -> Iterator[list[int]]:
    """In order. Given thousands of keys at once, PostgreSQL would read the whole table."""
    ordered = sorted(set(keys))
    return (ordered[first : first + _BY_INDEX] for first in range(0, len(ordered), _BY_INDEX))


def _cases(word: str) -> list[str]:
    return [storable(case) for case in (word, word.lower(), word.upper(), word.capitalize())]
