"""Which index a scan of runs walks: the narrowest that its filters allow."""

from collections.abc import Sequence

from aioflow.exceptions import InvalidRequest
from aioflow.store.database import Query
from aioflow.store.labels import label_keys
from aioflow.store.pages import Where
from aioflow.store.queries.base import Queries
from aioflow.store.queries.listings import likely
from aioflow.store.queries.listings.filters import (
    are_failed,
    choose_states,
    live_runs,
    only_live,
    runs_labelled,
)
from aioflow.store.queries.listings.run_search import (
    RunSearch,
    add_dates,
    with_label,
)
from aioflow.store.queries.scans import NAMED, Walk, narrowest


async def walk_of_runs(store: Queries, search: RunSearch, order: Sequence[str], scan: str) -> Walk:
    field, descending = order[0].removeprefix("-"), order[0].startswith("-")
    by_date = field == "logical_date" and search.dag_id is not None
    if len(order) > 1 or not (by_date or field == "key"):
        raise InvalidRequest("A scan lists runs as they were made, or one DAG's by logical date. Order them so.")
    columns: dict[str, type] = {"logical_date": float, "key": int} if by_date else {"key": int}
    where, filters = Where(), _indexed_runs(search, by_date)
    if scan == NAMED:
        where.among_keys("key", await likely.runs(store, search.words, search.dag_id, filters))
        return Walk("runs", where, columns, descending)
    if few := await narrowest(store, filters):
        where.add(f"key {few[0]}", *few[1])
        return Walk("runs", where, columns, descending)
    if search.held and not by_date:
        where.add("dag_id = ?", search.dag_id)
        return Walk("held_runs", where, {"run": int}, descending)
    if search.labels and not are_failed(search.states):
        where = with_label(label_keys(search.labels)[0], search.dag_id if by_date else None)
        add_dates(where, search, "run_date" if by_date else None)
        return Walk("run_labels", where, {"run_date": float, "run": int} if by_date else {"run": int}, descending)
    if are_failed(search.states):
        choose_states(where, "state", search.states)
    if by_date:
        where.add("dag_id = ?", search.dag_id)
        add_dates(where, search, "logical_date")
    return Walk("runs", where, columns, descending)


def _indexed_runs(search: RunSearch, by_date: bool) -> list[Query]:
    """For each filter that an index serves, the keys of the runs that pass it."""
    filters = runs_labelled(search.labels)
    if search.held:
        filters.append(("SELECT run FROM held_runs ORDER BY run", ()))
    if only_live(search.states):
        live = live_runs(search.dag_id, search.states)
        filters.append((f"SELECT key FROM runs {live.sql} ORDER BY dag_id, state, wake_at, key", live.values))
    add_dates(dated := Where(), search, "logical_date")
    if not by_date and (dated.sql or search.dag_id):
        dated.add("dag_id = ?", search.dag_id)
        # The index begins with the DAG.
        dated.add("dag_id IN (SELECT dag_id FROM dags)")
        filters.append((f"SELECT key FROM runs {dated.sql} ORDER BY dag_id, logical_date", dated.values))
    return filters
