"""What people call each kind of limit, for `explain()` and `health()`."""

from aioflow.core.admission import Limit
from aioflow.core.keyed_limits import Gate, KeySlots
from aioflow.secrets.masking import mask

CAPS = {"dag": "max_active_tasks", "task": "max_active_tis_per_dag", "task in run": "max_active_tis_per_dagrun"}


def name_limit(limit: Limit) -> str:
    if isinstance(limit, KeySlots | Gate):
        return f"the limit {limit.name!r}" + (f" for the key {mask(limit.key)[:100]!r}" if limit.key else "")
    if limit.kind in CAPS:
        return f"a place under {CAPS[limit.kind]}"
    if limit.kind == "runs":
        return f"a place under max_active_runs of DAG {limit.name!r}"
    if limit.kind == "processes":
        return "a process that can take it"
    if limit.kind == "suspects":
        return "a turn apart from the other tasks that were running when the engine died"
    return f"the {limit.kind} {limit.name!r}"
