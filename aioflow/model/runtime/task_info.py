"""A task instance as the engine reports it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from aioflow.model.states import TaskState


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """A task instance, or one of its tries. `map_index` is -1 unless it is mapped.

    `notes` has each of these keys only when it applies:

    - `rendered`: its rendered fields. `map_index_name`: what its `map_index_template` gave. `note`: its note.
    - `retry_at`, `marked_at`: when its next try is due, and when it was marked by hand, in epoch seconds.
    - `passed_over`: a deploy added it when the tasks below it had started, so it runs only if one is cleared.
    - `stopped`: it was cut short along with its run. `still_running`: its code has not yet returned.
    - `triggered`: the DAG id and run id of the run that its `TriggerDagRunOperator` started.
    """

    task_id: str
    map_index: int
    state: TaskState | None
    try_number: int = 0
    started_at: datetime | None = None
    ended_at: datetime | None = None
    error: str = ""
    notes: dict[str, Any] = field(default_factory=dict, repr=False)
    """Such as `rendered` fields, `retry_at`, `marked_at`, `passed_over` and `still_running`."""
