"""What the searches of runs, waits and requests share."""

import json
from collections.abc import Iterator, Mapping, Sequence

from aioflow.store.database import Query, storable
from aioflow.store.labels import label_keys
from aioflow.store.pages import Where
from aioflow.store.queries.base import Queries

HAS_LABEL = "EXISTS (SELECT 1 FROM run_labels AS other"
# For a look-up by how ids begin: how many runs it finds, of how many DAGs, and for how many words.
NAMED_RUNS, _DAGS, _WORDS = 200, 20, 3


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


def runs_labelled(labels: Mapping[str, str]) -> list[Query]:
    """For each label, the keys of its runs."""
    return [("SELECT run FROM run_labels WHERE label = ? ORDER BY label, run", [key]) for key in label_keys(labels)]


def beginnings(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The bounds of the texts that begin with each."""
    for start in sorted({case for word in words[:_WORDS] for case in (storable(word), storable(word).lower())}):
        yield start, f"{start}\U0010ffff"


async def runs_named(store: Queries, words: Sequence[str], dag_id: str | None) -> list[int]:
    """The keys of some runs whose ids begin with one of the words."""
    reads: list[Query] = []
    named = "run_id >= ? AND run_id < ? ORDER BY run_id LIMIT"
    for bounds in beginnings(words):
        # The index of ids begins with the DAG, so each DAG takes a look of its own.
        where = Where()
        where.add("dag_id = ?", dag_id)
        where.add(f"(SELECT run_id FROM runs WHERE runs.dag_id = dags.dag_id AND {named} 1) IS NOT NULL", *bounds)
        dags = await store.rows(f"SELECT dag_id FROM dags {where.sql} ORDER BY dag_id LIMIT {_DAGS}", *where.values)
        sql = f"SELECT key FROM runs WHERE dag_id = ? AND {named} ?"
        reads += [(sql, (name, *bounds, NAMED_RUNS // len(dags))) for (name,) in dags]
    return await keys_of(store, reads)


async def keys_of(store: Queries, reads: Sequence[Query]) -> list[int]:
    return [key for rows in await store.database.read(reads) for (key,) in rows] if reads else []


def _cases(word: str) -> list[str]:
    return [storable(case) for case in (word, word.lower(), word.upper(), word.capitalize())]
