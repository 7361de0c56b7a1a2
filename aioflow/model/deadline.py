"""`DAG(deadline=)`: a callback for a run that has not ended by a given time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from aioflow.exceptions import DagDefinitionError
from aioflow.model import arguments as check
from aioflow.model.dag_run import DagRun
from aioflow.model.support.importing import import_string
from aioflow.model.support.signature import signature_of

DEFAULT_AVERAGED_RUNS = 10


@dataclass(frozen=True)
class Reference:
    time: Callable[[DagRun, float], float | None]
    """Given a run and its start time, returns the time from which its deadline counts."""
    max_runs: int = 0
    """If above 0, the average length of at most this many of the latest successful runs is added."""
    min_runs: int = 0


class BaseDeadlineReference:
    """A reference of your own. `_evaluate_with` is called on the engine's loop, so it must be quick.

    Write `_evaluate_with(self, *, session, dagrun)`, and give a time or None. `session` is None.
    """

    max_runs = min_runs = 0

    @property
    def reference_name(self) -> str:
        return type(self).__name__

    def _evaluate_with(self, *, session: None, dagrun: DagRun) -> datetime | None:
        """Give the time from which this run's deadline counts, or None for no deadline."""
        raise NotImplementedError(f"{self.reference_name} must define _evaluate_with(self, *, session, dagrun).")

    def time(self, run: DagRun, start: float) -> float | None:
        offered: dict[str, Any] = {"session": None, "dagrun": run, "dag_id": run.dag_id, "run_id": run.run_id}
        accepts = signature_of(self._evaluate_with).accepts
        found = self._evaluate_with(**{name: value for name, value in offered.items() if accepts(name)})
        return None if found is None else check.moment(f"What {self.reference_name} gives", found).timestamp()


def _logical_date(run: DagRun, start: float) -> float:
    return run.logical_date.timestamp()


def _queued_at(run: DagRun, start: float) -> float:
    # A run that catches up with the past is made long after it was due.
    return run.run_after.timestamp() if run.external_trigger else start


def _fixed(seconds: float, run: DagRun, start: float) -> float:
    return seconds


class DeadlineReference:
    """What a `DeadlineAlert` counts from.

    - `DAGRUN_QUEUED_AT`: a manual run's trigger or `run_after`, or another run's start.
    - `DAGRUN_LOGICAL_DATE`, `FIXED_DATETIME(moment)`: that moment.
    - `AVERAGE_RUNTIME(max_runs=10, min_runs=max_runs)`: the first, plus the average length of the latest successful
      runs. With fewer than `min_runs` of those there is no deadline.
    """

    class TYPES:
        """When Airflow evaluates a custom reference. Here a run is queued as it is made, so they are the same."""

        DAGRUN_CREATED, DAGRUN_QUEUED = "created", "queued"

    DAGRUN_LOGICAL_DATE = Reference(_logical_date)
    DAGRUN_QUEUED_AT = Reference(_queued_at)

    @staticmethod
    def FIXED_DATETIME(dt: datetime) -> Reference:
        seconds = check.moment("FIXED_DATETIME", dt).timestamp()
        return Reference(partial(_fixed, seconds))

    @staticmethod
    def AVERAGE_RUNTIME(max_runs: int = 0, min_runs: int | None = None) -> Reference:
        most = check.whole(0)("max_runs", max_runs) or DEFAULT_AVERAGED_RUNS
        fewest = most if min_runs is None else check.whole(1)("min_runs", min_runs)
        if fewest > most:
            raise DagDefinitionError(f"AVERAGE_RUNTIME would never apply: min_runs is over {most}. Raise max_runs.")
        return Reference(DeadlineReference.DAGRUN_QUEUED_AT.time, most, fewest)

    @classmethod
    def register_custom_reference(cls, reference_class: Any, deadline_reference_type: str | None = None) -> Any:
        """Offer an instance as `DeadlineReference.TheClassName`."""
        if not (isinstance(reference_class, type) and issubclass(reference_class, BaseDeadlineReference)):
            raise DagDefinitionError(f"{reference_class!r} is no deadline reference. Subclass BaseDeadlineReference.")
        setattr(cls, reference_class.__name__, reference_class())
        return reference_class


def deadline_reference(deadline_reference_type: Any = None) -> Any:
    """`register_custom_reference` as a class decorator, with or without brackets."""
    register = DeadlineReference.register_custom_reference
    return register(deadline_reference_type) if isinstance(deadline_reference_type, type) else register


class DeadlineCallback:
    """A function, a notifier class or the dotted path of either, with its arguments."""

    def __init__(self, callback_callable: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        found = import_string(callback_callable) if isinstance(callback_callable, str) else callback_callable
        self.function = check.function("A deadline's callback", found)
        self.kwargs = check.mapping("kwargs", kwargs or {})

    def bound_to(self, context: Any) -> Callable[[], Any]:
        if isinstance(self.function, type):
            return partial(self.function(**self.kwargs), context)
        offered = {"context": context} if signature_of(self.function).accepts("context") else {}
        return partial(self.function, **offered | self.kwargs)


@dataclass(frozen=True)
class DeadlineAlert:
    """Calls back if the run has not ended by `reference + interval`. The run goes on.

    A callback with a `context` parameter gets a run callback's context, with `deadline` added.
    """

    reference: Reference | BaseDeadlineReference
    interval: timedelta
    """It may be negative, for a warning ahead of the reference."""
    callback: DeadlineCallback
    name: str | None = None

    def __post_init__(self) -> None:
        given = (self.reference, self.interval, self.callback)
        if not all(map(isinstance, given, (Reference | BaseDeadlineReference, timedelta, DeadlineCallback))):
            raise DagDefinitionError(
                "A DeadlineAlert takes a DeadlineReference, a timedelta and an AsyncCallback or SyncCallback, "
                f"but it is given {given!r}."
            )

    def due(self, run: DagRun, start: float, lengths: Sequence[float]) -> float | None:
        """`lengths` are those of the DAG's successful runs, the latest first. With too few there is no deadline."""
        lengths = lengths[: self.reference.max_runs]
        if len(lengths) < self.reference.min_runs:
            return None
        average = sum(lengths) / len(lengths) if lengths else 0
        counts_from = self.reference.time(run, start)
        return None if counts_from is None else counts_from + average + self.interval.total_seconds()


def check_alerts(name: str, value: Any) -> list[DeadlineAlert]:
    alerts = check.as_list(value)
    if not all(isinstance(alert, DeadlineAlert) for alert in alerts):
        raise DagDefinitionError(f"{name} must be a DeadlineAlert or a list of them, but it is {value!r}.")
    return alerts
