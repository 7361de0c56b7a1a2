"""The engine's methods for named subscriptions."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from aioflow.engine.api.base import EngineBase
from aioflow.engine.events.stream import Event, EventFilter, check_since
from aioflow.engine.events.subscriptions import Subscription
from aioflow.engine.runs.names import check_name
from aioflow.exceptions import InvalidRequest
from aioflow.model.support.signature import read_signature

Handler = TypeVar("Handler", bound=Callable[[Event], Any])


@dataclass(frozen=True, slots=True)
class SubscriptionInfo:
    """A named subscription: the last `seq` that it has passed, and how many events it is behind."""

    name: str
    position: int
    """The last `seq` that it is known to have passed."""
    behind: int


def _takes_an_event(handler: Any) -> bool:
    try:
        read_signature(handler).bind(None)
    except TypeError:
        return False
    except ValueError:
        # Some built-in functions do not tell.
        pass
    return True


class HandlerMethods(EngineBase):
    _subscriptions: dict[str, Subscription]

    def subscribe(
        self,
        name: str,
        handler: Callable[[Event], Any],
        *,
        state: str | Collection[str] | None = None,
        dag_id: str | None = None,
        run_id: str | None = None,
        task_id: str | None = None,
        kind: Literal["run", "task"] | None = None,
        since: int | None = None,
        retries: int | None = None,
    ) -> None:
        """Call `handler` with each matching event, in order and at least once, in one process at a time.

        A new name starts from now, or after `since`. A known one goes on from its stored position.
        An event whose handler raises is tried again until it passes, or `retries` times.

        The pause between tries doubles from 1 to 60 s, and the subscription's later events wait. The position is saved
        four times a second, so a crash repeats the last few events. A `def` handler runs in a thread. This is not
        awaited, and also works before the engine is entered.
        """
        check_name("subscription's name", name)
        if name in self._subscriptions:
            raise InvalidRequest(f"This engine already has a subscription {name!r}. Give this one another name=.")
        if not _takes_an_event(handler):
            raise InvalidRequest(f"A handler is a function that takes an event, not {handler!r:.80}.")
        if retries is not None and (type(retries) is not int or retries < 0):
            raise InvalidRequest(f"retries= takes a whole number, or None to try for ever, not {retries!r}.")
        check_since(since)
        wanted = EventFilter(dag_id, run_id, task_id, state, kind)
        wanted.conditions()
        subscription = Subscription(name, handler, wanted, since, retries)
        if self._session is not None:
            self._running.subscribers.add(subscription).start()
        self._subscriptions[name] = subscription

    def on(self, *states: str, name: str | None = None, **options: Any) -> Callable[[Handler], Handler]:
        """`subscribe` as a decorator. The name is the function's, unless one is given."""
        if states and callable(states[0]):
            raise InvalidRequest('engine.on needs its brackets: write @engine.on() or @engine.on("failed").')

        def decorate(handler: Handler) -> Handler:
            own_name = getattr(handler, "__name__", "<unnamed>")
            if name is None and not own_name.isidentifier():
                raise InvalidRequest("This handler has no name to store its position under. Give it one with name=.")
            self.subscribe(name or own_name, handler, **({"state": states, **options} if states else options))
            return handler

        return decorate

    async def unsubscribe(self, name: str) -> bool:
        """Stop its handler here and forget its position, so that it keeps no events. Whether it existed."""
        session, store = self._running, self._store
        self._subscriptions.pop(name, None)
        await session.subscribers.remove(name)
        existed = name in await store.events.positions()
        if existed:
            await store.write_with_retry([store.events.unsubscribe(name)])
        return existed

    async def subscriptions(self) -> list[SubscriptionInfo]:
        """Every name that the store knows, whichever process has its handler."""
        positions, (_, last_seq) = await self._store.events.positions(), await self._store.events.range()
        return [SubscriptionInfo(name, seq, last_seq - seq) for name, seq in positions.items()]
