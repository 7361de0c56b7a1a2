"""Asset watchers: triggers that run with no task, and whose events update an asset."""

import functools
from collections.abc import AsyncIterator, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from aioflow.exceptions import AirflowException, DagDefinitionError
from aioflow.model import arguments as check
from aioflow.model.runtime.triggers import BaseTrigger, TriggerEvent, class_named_by
from aioflow.model.support.importing import portable_name
from aioflow.model.values import codec


class BaseEventTrigger(BaseTrigger):
    """A trigger that can watch an asset. Each event is on disk before `run` goes on from its `yield`.

    So acknowledge a message after the `yield`. `self.asset_state_store` keeps values such as an offset, and is not
    awaited here. A value that is set just before a `yield` is stored in the event's own commit.

    A shared stream moves in step with its slowest trigger. One that spends 300 s on a message gets `AckTimeout`.
    """

    asset_state_store: Any = None
    """While it watches: the state store of its assets."""
    queue: str | None = None

    def __init__(self, *, queue: str | None = None, **kwargs: Any) -> None:
        self.queue = queue

    def shared_stream_key(self) -> Hashable | None:
        """Triggers with equal keys read one stream, each through `filter_shared_stream` in place of `run`."""
        return None

    @classmethod
    def open_shared_stream(cls, kwargs: dict[str, Any]) -> AsyncIterator[Any]:
        """An endless async generator of messages. `kwargs` are the arguments of one of the triggers."""
        raise NotImplementedError(f"{cls.__name__} has a shared_stream_key, so it must define open_shared_stream.")

    @classmethod
    def create_shared_stream_producer(cls, kwargs: dict[str, Any]) -> "SharedStreamProducer":
        """Define this in place of `open_shared_stream` if the messages have to be acknowledged."""
        return _Unacknowledged(cls, kwargs)

    def filter_shared_stream(self, shared_stream: AsyncIterator[Any]) -> AsyncIterator[TriggerEvent]:
        """An async generator of the events that this trigger makes of the messages."""
        raise NotImplementedError(
            f"{type(self).__name__} has a shared_stream_key, so it must define filter_shared_stream."
        )


class AssetWatcher:
    """Give it to `Asset(watchers=[...])`. The trigger is rebuilt from `serialize()` each time it starts.

    It runs in the leader while an active DAG is scheduled on the asset, and equal triggers run once. Each event becomes
    an update with `extra={"from_trigger": True, "payload": ...}`. A trigger that ends is started again after 1 s. If it
    raised or gave no event, the pause doubles up to 60 s, and `explain()` tells of it.
    """

    def __init__(self, name: str, trigger: BaseEventTrigger) -> None:
        self.name = check.text("A watcher's name", name)
        self.trigger = trigger
        if not isinstance(trigger, BaseEventTrigger):
            raise DagDefinitionError(
                f"The watcher {name!r} needs an instance of a BaseEventTrigger, but got {trigger!r}. "
                "An ordinary trigger reports a state, and would fire again for as long as that lasts."
            )
        try:
            path, arguments = trigger.serialize()
            self.kind: Any = _able_to_watch(class_named_by(trigger, path))
            self.arguments = codec.encode(dict(sorted(arguments.items())))
        except Exception as error:
            raise DagDefinitionError(f"The trigger of the watcher {name!r} cannot be rebuilt: {error}") from error
        self.identity = portable_name(path), self.arguments
        """Watchers in which this is equal share one running trigger."""

    def __repr__(self) -> str:
        return f"AssetWatcher({self.name!r}, {self.kind.__name__})"


@functools.cache
def _with_stream_methods(kind: type[BaseTrigger]) -> type[BaseTrigger]:
    names = ("shared_stream_key", "open_shared_stream", "create_shared_stream_producer")
    members = {name: vars(BaseEventTrigger)[name] for name in names}
    return type(kind.__name__, (kind,), {**members, "__module__": kind.__module__, "__qualname__": kind.__qualname__})


def _able_to_watch(kind: Any) -> type[BaseTrigger]:
    """`MessageQueueTrigger` serializes as its queue's own trigger, and that of Redis is no `BaseEventTrigger`."""
    return kind if issubclass(kind, BaseEventTrigger) else _with_stream_methods(kind)


class AckTimeout(AirflowException):
    """A trigger kept a shared stream waiting for too long."""


@dataclass(frozen=True, slots=True)
class AdvanceOutcome:
    """How many of a stream's triggers dealt with a message, failed on it, or refused it."""

    acked: int
    failed: int
    rejected: int = 0

    @property
    def is_clean(self) -> bool:
        return self.acked > 0 and not self.failed and not self.rejected


class AdvanceItem(NamedTuple):
    broker_payload: Any
    outcome: AdvanceOutcome


class SharedStreamProducer:
    """The broker's side of a shared stream."""

    def open_stream(self) -> AsyncIterator[tuple[Any, Any]]:
        """An endless async generator of pairs: a message, and what `advance` needs to acknowledge it."""
        raise NotImplementedError(f"{type(self).__name__} must define open_stream.")

    async def advance(self, batch: Sequence[AdvanceItem]) -> None:
        """Called in the stream's order, once all triggers are done with the messages and their events are on disk."""
        raise NotImplementedError(f"{type(self).__name__} must define advance.")

    def get_advance_lane(self, broker_payload: Any) -> Hashable:
        """Airflow's method. It is never called: messages are acknowledged one at a time, in order."""
        return None

    async def aclose(self) -> None:
        """Called when the stream has ended, for whatever reason."""


class _Unacknowledged(SharedStreamProducer):
    def __init__(self, kind: type[BaseEventTrigger], kwargs: dict[str, Any]) -> None:
        self._messages: Any = kind.open_shared_stream(kwargs)

    async def open_stream(self) -> AsyncIterator[tuple[Any, Any]]:
        async for message in self._messages:
            yield message, None

    async def advance(self, batch: Sequence[AdvanceItem]) -> None:
        pass

    async def aclose(self) -> None:
        await self._messages.aclose()


stream_reader: ContextVar[Any] = ContextVar("aioflow_stream_reader", default=None)


def reject_shared_stream_event() -> None:
    """In `filter_shared_stream`: reject the current message, so that the producer can dead-letter it."""
    reader = stream_reader.get()
    if reader is None or not reader.settle("rejected"):
        BaseTrigger.log.warning("reject_shared_stream_event did nothing, since no shared message was in hand.")
