"""Which runs a run may look back at: those of its named schedule, or else those of its DAG that have none."""

from typing import NamedTuple

UNNAMED = "schedule = ''"


class History(NamedTuple):
    """A condition on `runs`. An index gives those that meet it in the order of their logical dates and keys."""

    condition: str
    values: tuple[str | float, ...]


def all_runs_of(dag_id: str) -> History:
    return History("dag_id = ?", (dag_id,))


def history_of(dag_id: str, schedule: str) -> History:
    if not schedule:
        return History(f"dag_id = ? AND {UNNAMED}", (dag_id,))
    # The last term lets the partial index `runs_by_schedule` serve. SQLite would fold a bare parameter into that term.
    return History("dag_id = ? AND schedule = (SELECT CAST(? AS TEXT)) AND schedule != ''", (dag_id, schedule))


def seen_from(dag_id: str, schedule: str) -> tuple[str, list[str]]:
    """A condition for a search of any DAGs' runs by a run of this schedule: its schedule's, and others' plain ones."""
    if not schedule:
        return UNNAMED, []
    return f"(schedule = ? AND schedule != '' OR dag_id != ? AND {UNNAMED})", [schedule, dag_id]
