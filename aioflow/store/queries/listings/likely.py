"""Finds a few runs that are likely to match a search, wherever they lie, by the indexes that the engine needs anyway.

These are guesses: a scan tests each, and reaches in its own time any that are missed here. `filters` are the queries
for runs' keys that an index serves, and the first few that each gives are guesses too.
"""

from collections.abc import Sequence
from functools import reduce
from string import digits
from typing import NamedTuple

from aioflow.store.database import Query, storable
from aioflow.store.pages import Where
from aioflow.store.queries.base import Queries
from aioflow.store.queries.listings.filters import add_words
from aioflow.store.signal_names import SIGNAL

# How many words are looked up, in how many DAGs each, and how many runs each may find.
_WORDS, _DAGS, _RUNS = 3, 20, 200
# Random ids have a stem each. So many are tried in one DAG, and in all.
_STEMS, _ALL_STEMS = 100, 3000
_LAST = "\U0010ffff"


class _Index(NamedTuple):
    """Of names. It begins with a group, as that of run ids does with the DAG."""

    name: str
    run: str
    entries: str
    """Those of the group that is filled in."""
    partial: str = ""
    """The index's own condition. It comes after a range, since SQLite starts from the first bound that it meets."""


_RUN_IDS = _Index("run_id", "key", "FROM runs WHERE runs.dag_id = {}")
# It has a single group, whose name is empty.
_WAIT_KEYS = _Index("key", "run", "FROM waits WHERE {} = ''", "AND key > ''")


async def runs(store: Queries, words: Sequence[str], dag_id: str | None, filters: Sequence[Query]) -> list[int]:
    """By their ids, and the latest of the DAGs that a word names. With no word, each DAG's latest."""
    latest = "SELECT key FROM runs WHERE runs.dag_id = {} ORDER BY logical_date DESC LIMIT"
    if not words:
        dags, values = _dags(dag_id)
        sql = f"SELECT coalesce(({latest.format('parts.part')} 1), 0) FROM ({dags}) AS parts"
        return await _keys(store, [(sql, values)], filters)
    reads = await _by_name(store, _RUN_IDS, _dags(dag_id), words)
    if dag_id is None:
        reads += await _by_dag(store, None, "dag_id", words, latest.format("?"))
    return await _keys(store, reads, filters)


async def waiting_runs(store: Queries, words: Sequence[str], dag_id: str | None, filters: Sequence[Query]) -> list[int]:
    """By their ids or their signals, and running ones of the DAGs whose id or tasks a word names."""
    running = "SELECT key FROM runs WHERE runs.dag_id = {} AND state = 'running' AND wake_at >= 0 "
    running += "ORDER BY wake_at, key LIMIT"
    # The case keeps the long text from being read for a DAG that is idle.
    text = f"CASE WHEN ({running.format('dags.dag_id')} 1) > 0 THEN dag_id || ' ' || structure END"
    reads = [
        *await _by_name(store, _RUN_IDS, _dags(dag_id), words),
        *await _by_name(store, _WAIT_KEYS, ("SELECT CAST('' AS TEXT) AS part", ()), words, SIGNAL),
        *await _by_dag(store, dag_id, text, words, running.format("?")),
    ]
    return await _keys(store, reads, filters)


async def _by_name(store: Queries, index: _Index, groups: Query, words: Sequence[str], prefix: str = "") -> list[Query]:
    """Reads of the runs whose names begin with a word, or have it as their number."""
    name = index.name
    reads: list[Query] = []
    within = f"AND {name} >= {{0}} AND {name} < {{0}} || '{_LAST}' {index.partial} ORDER BY {name} LIMIT"
    is_used = f"(SELECT {name} {index.entries.format('starts.part')} {within.format('starts.start')} 1) IS NOT NULL"
    read = f"SELECT {index.run} {index.entries.format('?')} {within.format('?')} ?"
    for word in sorted({storable(case) for typed in words[:_WORDS] for case in (typed, typed.lower())}):
        plain: Query = f"SELECT part, CAST(? AS TEXT) AS start FROM ({groups[0]}) AS parts", (prefix + word, *groups[1])
        for sql, values in [plain, _after_stems(index, groups, word)] if word[0] in digits else [plain]:
            used = await store.rows(f"SELECT part, start FROM ({sql}) AS starts WHERE {is_used} LIMIT {_DAGS}", *values)
            reads += [(read, (part, start, start, _RUNS // len(used))) for part, start in used]
    return reads


def _after_stems(index: _Index, groups: Query, number: str) -> Query:
    """The names that would have this number, such as `order-7` where there is an `order-1`.

    A stem is what comes before a name's first digit. A million names have few, and one look at the index passes all
    that have the same. So only the first name of each is read.
    """
    name, least = index.name, f"{index.partial} ORDER BY {index.name} LIMIT 1"
    letters = reduce(lambda sql, digit: f"replace({sql}, '{digit}', '')", digits, "sample")
    stem = f"substr(sample, 1, length(sample) - length(ltrim(sample, {letters})))"
    past = f"CASE WHEN sample = {letters} THEN sample ELSE {stem} || '9{_LAST}' END"
    first = f"SELECT {name} {index.entries.format('parts.part')} {least}"
    following = f"SELECT {name} {index.entries.format('walk.part')} AND {name} > {past} {least}"
    walk = (
        f"SELECT part, ({first}), 1 FROM ({groups[0]}) AS parts UNION ALL "
        f"SELECT part, ({following}), depth + 1 FROM walk WHERE sample IS NOT NULL AND depth < {_STEMS}"
    )
    samples = f"SELECT part, sample FROM walk WHERE sample IS NOT NULL LIMIT {_ALL_STEMS}"
    # The number may also follow an earlier one, as in `eu1-order-7`, or be padded, as in `invoice-0007`.
    before_last = f"rtrim(sample, '{digits}')"
    is_padded = f"sample LIKE '%00%' AND length(sample) - length({before_last}) > {len(number)}"
    padding = f"CASE WHEN {is_padded} THEN substr(sample, 1, length(sample) - {len(number)}) ELSE {before_last} END"
    starts = " UNION ".join(f"SELECT part, {text} || ? AS start FROM samples" for text in (stem, before_last, padding))
    sql = f"WITH RECURSIVE walk (part, sample, depth) AS ({walk}), samples AS ({samples}) {starts}"
    return sql, (*groups[1], number, number, number)


async def _by_dag(store: Queries, dag_id: str | None, text: str, words: Sequence[str], read: str) -> list[Query]:
    """The read for each of the DAGs whose text has a word."""
    reads: list[Query] = []
    for word in words[:_WORDS]:
        where = Where()
        where.add("dag_id = ?", dag_id)
        add_words(where, [word], text)
        # The shortest first, since that is the one whose id was typed in full.
        sql = f"SELECT dag_id FROM dags {where.sql} ORDER BY length(dag_id), dag_id LIMIT {_DAGS}"
        dags = await store.rows(sql, *where.values)
        reads += [(f"{read} ?", (name, _RUNS // len(dags))) for (name,) in dags]
    return reads


def _dags(dag_id: str | None) -> Query:
    where = Where()
    where.add("dag_id = ?", dag_id)
    return f"SELECT dag_id AS part FROM dags {where.sql}", where.values


async def _keys(store: Queries, reads: Sequence[Query], filters: Sequence[Query]) -> list[int]:
    reads = [*reads, *((f"{sql} LIMIT {_RUNS}", values) for sql, values in filters)]
    return [key for rows in await store.database.read(reads) for (key,) in rows] if reads else []
