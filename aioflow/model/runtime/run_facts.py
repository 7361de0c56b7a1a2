"""What the engine knows of a run besides its dates, state and `conf`. Most runs have only the defaults."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from aioflow.model.assets.partition import Partition

# Schema 3 kept these among the facts.
_NOW_COLUMNS = ("lane", "in_lane")
# The `reason` of a run under `overlap="replace"`.
REPLACED = "A later trigger for the same key replaced the run."


class RunFacts(NamedTuple):
    """The field names are stored, so renaming one needs a migration."""

    reason: str = ""
    """Why it was aborted: by a cancel, its timeout or `fail_fast`. A repair that resumes it drops this."""
    aborted_at: float = 0
    timed_out: bool = False
    stops_teardowns: bool = False
    """It was cancelled with `stop_teardowns`, or before it started."""
    failure: str = ""
    """For a run that failed without an abort: the task that failed, and its error."""
    held: str = ""
    """Why it cannot go on under the code that is loaded now."""
    held_since: float = 0
    held_by: str = ""
    """The version of the graph that held it."""
    original_ids: Mapping[str, str] = {}
    """For each task that was renamed during the run, the id that it first had."""
    version_ids: Mapping[str, str] = {}
    """For each task that was renamed while the run kept its version of the graph, its id in that version."""
    dropped: Sequence[str] = ()
    """Started tasks that a deploy dropped. A task that a later one adds may be one of these under a new name."""
    alarms: Mapping[str, float] = {}
    """When its timeout, SLAs and deadlines are due, by name."""
    accepted: bool = False
    """It got its SLAs and deadlines while it was queued."""
    unchecked: bool = False
    """It was made while its DAG was not loaded, so its `conf` has yet to be checked against the DAG's params."""
    partition: Partition | None = None
    asset_events: Sequence[Mapping[str, Any]] = ()
    clears: int = 0
    clears_under_way: int = 0
    """How often tasks were cleared while others ran, counted only where those may be in other processes."""
    loop_restarts: Mapping[str, Sequence[int]] = {}
    """For each loop, the iterations at which a cleared gate began a new trajectory."""
    triggered_by: str = ""
    labels: Mapping[str, str] = {}
    delayed: bool = False
    """It waits for its `run_after`, outside its DAG's queue."""
    parent: int = 0
    """The key of the run whose task started it in order to wait for it."""
    held_above: str = ""
    """The keys and the DAGs of the runs that wait for it, directly or through others."""
    lenders: Sequence[str] = ()
    """The tasks that wait for it while they hold slots, which its own tasks may borrow. The nearest is first."""
    abandoned: Sequence[Sequence[str]] = ()
    """The DAG's and the run's ids of each child run that has yet to be cancelled."""
    unwinding: Sequence[Sequence[str]] = ()
    """The same for each that has been cancelled and has yet to end, if an undo may have to wait for that."""
    latest_by: float = 0
    """Under `overlap="latest"`: later triggers update it while it waits, and may put it off until this time."""
    updated: bool = False
    """One of them has."""
    opens_backfill: bool = False
    """It is the first run of a backfill, and so depends on no earlier one."""
    undoable: bool = False
    """Work that has an undo has succeeded in it."""
    messages: int = 0
    """How many have been posted to it."""
    unread: int = 0
    updates: int = 0
    """How many values its tasks have published."""
    failed_in: int = 0
    """The backfill that counts it as failed."""

    @property
    def former_ids(self) -> dict[str, str]:
        return {**self.original_ids, **self.version_ids}

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        partition = stored.get("partition")
        fields = {name: value for name, value in stored.items() if name not in _NOW_COLUMNS}
        return cls(**{**fields, "partition": partition and Partition(*partition)})


NO_RUN_FACTS = RunFacts()


def non_defaults(facts: Any) -> dict[str, Any]:
    """The fields of a named tuple that need storing."""
    defaults = facts._field_defaults
    return {name: value for name, value in zip(facts._fields, facts, strict=True) if value != defaults[name]}
