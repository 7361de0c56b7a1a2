"""What the rules know of a task instance besides its state and times. Most instances have only the defaults."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class TaskFacts(NamedTuple):
    """Immutable, so that many tasks can share one. The field names are stored, so renaming one needs a migration."""

    # About the latest try.
    error: str = ""
    retry_at: float = 0
    skip: Sequence[str] = ()
    again: bool = False
    """Of a loop's gate: another iteration follows."""
    open_request: int = 0
    """The number of the request for input that it waits on."""
    refused: bool = False
    """The store would not take its row."""
    stopped: bool = False
    """An abort of its run cut it short. Until someone clears or marks it, the run cannot succeed."""
    still_running: bool = False
    """It was told to stop, and its code has not returned yet."""
    held_for: float = 0
    """Seconds for which a deploy held its run, which do not count towards its timeouts."""
    marked_at: float = 0
    passed_over: bool = False
    """A deploy added it when all the tasks below it had started."""
    lacks: Sequence[str] = ()
    """The keys of results that a deploy came to need, and that it had ended without."""
    item: str = ""
    """A digest of the item that it ran on, noted when its mapping's source was cleared."""
    outdated: bool = False
    """It was failed because its item has changed. Until someone clears or marks it, the run cannot succeed."""
    child: Sequence[str] = ()
    """The DAG's and the run's ids of the child run that it waits for."""
    detached: bool = False
    """That run goes on if this task is stopped."""
    stands: bool = False
    """Of a loose step that has not succeeded: it is not run again, and gives its caller this end."""
    undo_noted: bool = False
    """Its success has been added to `owed`."""
    undone: bool = False
    """Its undo has succeeded. A repair runs it again."""

    # About all tries since it was last cleared.
    cleared: bool = False
    free_tries: int = 0
    """Earlier tries that used no retry."""
    interrupts: int = 0
    """Tries that lost their worker."""
    crashes: int = 0
    """Tries during which the engine's process died."""
    first_started_at: float = 0
    reschedules: Sequence[float] = ()
    """How many tries in a row a retry policy has rescheduled, and since when."""
    callbacks: str = ""
    """Of a step: the name by which its callbacks are found after a restart."""
    first_request: int = 0
    """The first request for input whose answer still holds. It outlives only a try that is cut off."""

    # These outlast a clearing too, unless it had succeeded.
    message: int = 0
    """The number of the message that it took, as a `MessageSensor`."""
    published: int = 0
    """How many values it has published."""

    # These outlast any clearing.
    owed: Sequence[Sequence[Any]] = ()
    """Its successes that are yet to be undone if the run fails, each an `Owed` of `core/undo.py`."""
    generation: int = 0
    """How often it has been undone. Its idempotency key changes with this."""

    # Of the record that stands for a whole mapped task.
    length: int | None = None
    keyed_by_item: bool = False
    """Its instances' idempotency keys and state depend on their items. Schema 2 keyed them by index alone."""
    verdict: str = ""
    """The final state that each instance gets as it is made."""
    skippers: Sequence[str] = ()
    """Mapped tasks above it whose instances may each skip their own index."""

    def for_next_try(self, started_at: float) -> "TaskFacts":
        return TaskFacts(
            cleared=self.cleared,
            free_tries=self.free_tries,
            interrupts=self.interrupts,
            crashes=self.crashes,
            first_started_at=(self.first_started_at or started_at) + self.held_for,
            reschedules=self.reschedules,
            message=self.message,
            published=self.published,
            owed=self.owed,
            generation=self.generation,
            first_request=self.first_request,
            callbacks=self.callbacks,
        )


NO_FACTS = TaskFacts()
