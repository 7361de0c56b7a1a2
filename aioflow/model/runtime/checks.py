"""Shared checks: how many parked sensors get their answers from one call.

A sensor names a `Check` and its own key in a `Watch`. The engine groups the watches whose checks are equal,
asks about all their keys together, and runs a sensor again only when there is an answer for it.
"""

import asyncio
import functools
import random
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, ClassVar, Protocol

from aioflow.exceptions import AirflowException
from aioflow.model.host import Host
from aioflow.model.runtime.invoke import call_on_loop
from aioflow.model.runtime.waits import Wait
from aioflow.model.settings import secrets_backend
from aioflow.model.settings.connection import fetch_connections

SHORTEST_PAUSE = 0.01

Nudge = Callable[[Iterable[Hashable] | None], None]


class Outage(AirflowException):
    """What a check asks is down or overloaded. Native sensors take this as "not yet", and Airflow's fail the try."""


@dataclass(frozen=True, slots=True)
class NotYet:
    """The answer "not yet", with a reason for people. `poke` may return one too."""

    reason: str = "not yet"
    again_at: float | None = None
    """When the key is worth another look, ahead of its interval. A wait may overrun its deadline once for this."""

    def __bool__(self) -> bool:
        return False


NOT_YET = NotYet()


class Check:
    """One question that many waits share. Make a subclass a frozen dataclass of all that affects the answer.

    Equal checks share calls, so whatever selects the credentials, such as a connection id, must be a field.

    `ask` gets up to `batch_size` keys (500), and `host.resources` has the engine's resources. If it raises, all its
    keys fail, so check a sensor's own arguments in `watch`. An `Outage` means "not yet". The checks of one class make
    up to `concurrency` calls at once (8).
    """

    __slots__ = ()

    kind: ClassVar[str] = "poll"
    """For people and filters."""
    batch_size: ClassVar[int] = 500
    """The most keys in one call of `ask`."""
    concurrency: ClassVar[int] = 8
    """The most calls in flight in one `lane`."""
    min_gap: ClassVar[float] = 1.0
    """New waits pull a check forward at most once in this many seconds."""
    leeway: ClassVar[float] = 0
    """The share of its pause, and at most a second, by which a check may come early to fall due along with others."""
    absent: ClassVar[NotYet] = NOT_YET
    """What a key that `ask` leaves out is told."""

    @property
    def lane(self) -> Hashable:
        """The concurrency group: checks with equal lanes share one queue and one `concurrency` limit."""
        return id(type(self))

    @property
    def time_limit(self) -> float | None:
        """A call that takes more seconds than this is an `Outage`."""
        return 60.0

    def describe(self, key: Any) -> str:
        """What a wait on this key waits for, for people."""
        return type(self).__name__ if key is None else f"{type(self).__name__} {key}"

    def ask(self, host: Host, keys: Sequence[Any]) -> Mapping[Any, Any] | Awaitable[Mapping[Any, Any]]:
        """Give each key's answer. A `def` runs in a thread.

        Leave a key out, or give `NotYet`, to keep it waiting. Give an exception to fail that key alone.
        """
        raise NotImplementedError(f"{type(self).__name__} must define ask(self, host, keys).")

    def subscribe(self, host: Host, nudge: Nudge) -> Callable[[], None] | None:
        """Optionally listen for hints: `nudge(keys)` has those keys, or all for `None`, checked soon.

        It is called on the loop when the first wait arrives. What it returns is called when the last has left.
        """
        return None

    def joined(self, key: Any) -> None:
        """Called when a key gets its first wait."""

    def left(self, key: Any) -> None:
        """Called when a key loses its last wait."""


@dataclass(frozen=True, slots=True)
class Pace:
    """How long a sensor pauses between checks."""

    interval: float = 30
    backoff: bool = False
    longest: float = float("inf")
    jitter: float = 0

    def pause(self, waited: float) -> float:
        # Pausing for as long as one has waited doubles the pause, and needs no counter that a restart would lose.
        pause = min(max(self.interval, waited), self.longest) if self.backoff else self.interval
        return pause if pause > SHORTEST_PAUSE else SHORTEST_PAUSE

    def vary(self, pause: float) -> float:
        return pause * (1 + random.uniform(-self.jitter, self.jitter)) if self.jitter else pause


shared_pace = functools.lru_cache(maxsize=256)(Pace)
_DEFAULT_PACE = Pace()


class Watch:
    """One wait's part in a shared check."""

    __slots__ = (
        "check", "checks", "key", "last_answer", "limit", "pace", "rounds", "screen", "serial", "timer", "token",
        "tolerates_outages", "wait",
    )  # fmt: skip

    # The engine keeps these.
    wait: Wait
    serial: int
    limit: float
    timer: Any
    # Copied from the wait and updated lazily, as of `rounds`, so that a round touches few objects.
    checks: int
    last_answer: str
    rounds: int

    def __init__(self, check: Check, key: Hashable = None, screen: Callable[[Any], NotYet | None] | None = None):
        """`screen` filters each answer on the loop. If it returns `NotYet`, the sensor is not run again."""
        self.check = check
        self.key = key
        self.screen = screen
        self.pace = _DEFAULT_PACE
        self.tolerates_outages = True
        self.token: Any = None

    def __lt__(self, other: "Watch") -> bool:
        return self.limit < other.limit

    def for_wait(self, pace: Pace, tolerates_outages: bool) -> "Watch":
        """A copy for the engine. What would break its grouping fails here, in the task that named it."""
        check = self.check
        if not isinstance(check, Check) or check.batch_size < 1 or check.concurrency < 1:
            raise TypeError(f"A Watch needs a Check whose batch_size and concurrency are above 0, but got {check!r}.")
        try:
            hash((check, check.lane, self.key))
        except TypeError as error:
            raise TypeError(
                f"{type(check).__name__} and its key must be hashable ({error}). "
                "Use @dataclass(frozen=True), and tuples in place of lists and dicts."
            ) from None
        watch = Watch(check, self.key, self.screen)
        watch.pace, watch.tolerates_outages = pace, tolerates_outages
        return watch

    def screened(self, value: Any) -> Any:
        """The answer, or the `NotYet` or the exception that the screen puts in its place."""
        if self.screen is None or isinstance(value, NotYet | Exception):
            return value
        try:
            held = self.screen(value)
        except Exception as error:
            return error
        return value if held is None else held


@dataclass(slots=True)
class Answer:
    """What a watch delivers, as `ti.wait.answer`."""

    value: Any
    asked_at: float
    next_at: float | None = None
    error: BaseException | None = None
    frames: TracebackType | None = None

    def result(self) -> Any:
        if self.error is not None:
            # Many sensors raise this one error, and each would otherwise add its frames to those of all before it.
            raise self.error.with_traceback(self.frames)
        return self.value


class Holder(Protocol):
    async def hold(self, wait: Wait) -> Answer | None:
        """Return when a task that parked with this wait would be run again."""


class Watcher:
    """The engine's waits, for task code that keeps its coroutine: `host.service(Watcher)`."""

    holder: Holder | None = None
    """It is `None` in a worker, where sensors ask for themselves."""


async def ask(check: Check, host: Host, keys: Sequence[Any]) -> Mapping[Any, Any]:
    """Call a check of either kind, within its time limit."""
    limit = asyncio.timeout(check.time_limit)
    try:
        async with limit:
            secrets_backend.keep_answers()
            await fetch_connections(check)
            found = await call_on_loop(host.to_thread, check.ask, host, keys)
    except TimeoutError:
        if limit.expired():
            raise Outage(f"No answer within {check.time_limit:g} seconds.") from None
        raise
    if not isinstance(found, Mapping):
        raise TypeError(
            f"{type(check).__name__}.ask returned {type(found).__name__}. Return a dict from each key to its answer."
        )
    return found


def frozen(value: Any) -> Hashable:
    """A hashable copy that can be a field of a check: it is equal only for equal values of the same types."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, Mapping):
        return dict, *((frozen(key), frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *map(frozen, value)
    part: object = value if isinstance(value, Hashable) else id(value)
    return type(value), part
