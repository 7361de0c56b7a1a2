"""Each run's messages: kept in the order of posting, and taken once.

A message is a row, which names the task that took it. The run's facts count its messages and the unread ones, so a run
with nothing unread needs no look at the store. Memory has only the first few unread messages of each name.

Their indexes hold digests of names and ids, since either may contain a secret.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from weakref import WeakValueDictionary

from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.engine.events.stream import Notice
from aioflow.engine.runs.names import check_name
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import command
from aioflow.exceptions import InvalidRequest, RunEnded
from aioflow.secrets.masking import mask
from aioflow.store.queries.messages import Posted
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import MESSAGES

MOST_MESSAGES = 1_000_000
# How many messages of a name one read brings, and how many of a run's stay in memory when they are posted.
PAGE = 16


class _Mailbox:
    __slots__ = ("held", "queues", "returns", "unlanded", "unlanded_ids", "whole")

    def __init__(self) -> None:
        self.queues: dict[str, deque[Posted]] = {}
        """By name, the oldest unread messages. None of these is empty."""
        self.held = 0
        self.whole: set[str] = set()
        """Names that have no unread message besides those in their queues."""
        self.unlanded = 0
        """Posts and takes that a read of the store may not show yet."""
        self.unlanded_ids: set[str] = set()
        self.returns = 0
        """How many messages have been put back. Each outdates a read that is under way."""

    def has_all(self, run: LiveRun, name: str) -> bool:
        return self.held == run.facts.unread or name in self.whole

    def knows_next(self, run: LiveRun, name: str) -> bool:
        return name in self.queues or self.has_all(run, name)

    def add(self, message: Posted) -> None:
        self.queues.setdefault(message.name, deque()).append(message)
        self.held += 1

    def remove(self, name: str, oldest: bool) -> Posted:
        queue = self.queues[name]
        message = queue.popleft() if oldest else queue.pop()
        self.held -= 1
        if not queue:
            del self.queues[name]
        return message


class Mailboxes(Part):
    def __init__(self, context: Context, run_cache: RunCache) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._boxes: dict[LiveRun, _Mailbox] = {}
        # Posts to one run keep their order, and none comes during a read of its unread messages.
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self.on_post: list[Callable[[LiveRun, str], None]] = []
        """Each gets the run and the name, and may `take` by that name, in the commit of the post."""
        self.on_return: list[Callable[[LiveRun], None]] = []
        """A message is unread again, and memory does not have its name."""
        run_cache.on_evict.append(self._forget)

    @command("post")
    async def post(self, dag_id: str, run_id: str, name: str, payload: str, message_id: str | None = None) -> bool:
        check_name("message's name", name)
        if message_id is not None:
            check_name("message's id", message_id)
        async with self._turns.setdefault((dag_id, run_id), asyncio.Lock()):
            run = await self._run_cache.find(dag_id, run_id)
            with self._run_cache.holding(run):
                # Before the run's state is looked at, since the first post may be what ended it.
                if message_id is not None and await self._has_id(run, message_id):
                    return False
                if not self.is_prepared(run, [name]):
                    await self._fill(run, name, 1)
                self._add(run, name, payload, message_id)
        return True

    def is_prepared(self, run: LiveRun, names: Iterable[str]) -> bool:
        if not run.facts.unread:
            return True
        box = self._box(run)
        return all(box.knows_next(run, name) for name in names)

    async def prepare(self, run: LiveRun, names: Sequence[str]) -> None:
        """Bring in what `take` needs. That holds until the caller next awaits."""
        if self.is_prepared(run, names):
            return
        with self._run_cache.holding(run):
            async with self._turns.setdefault((run.dag_id, run.run_id), asyncio.Lock()):
                box = self._box(run)
                while unknown := next((name for name in names if not box.knows_next(run, name)), None):
                    await self._fill(run, unknown, PAGE)

    def peek(self, task: LiveTask, names: Iterable[str]) -> Posted | None:
        """The oldest unread message with one of these names, if it came in time."""
        box = self._boxes.get(task.run)
        if box is None or not (heads := [box.queues[name][0] for name in names if name in box.queues]):
            return None
        return None if is_too_late(task, (message := min(heads)).at) else message

    def take(self, task: LiveTask, names: Iterable[str]) -> Posted | None:
        """What `peek` gives. The caller records that it has it, in the same step."""
        if (message := self.peek(task, names)) is None:
            return None
        run, box = task.run, self._boxes[task.run]
        box.remove(message.name, oldest=True)
        self.transitions().set_facts(run, run.facts._replace(unread=run.facts.unread - 1))
        self.commits.execute(self.store.messages.take(task, message.seq, self.now()))
        self._await_landing(box)
        return message

    def put_back(self, run: LiveRun, seq: int) -> None:
        """It keeps its place among the unread. The caller records that it no longer has it, in the same step."""
        box = self._box(run)
        box.queues, box.held, box.whole, box.returns = {}, 0, set(), box.returns + 1
        self.transitions().set_facts(run, run.facts._replace(unread=run.facts.unread + 1))
        self.commits.execute(self.store.messages.put_back(run.key, seq))
        self._await_landing(box)
        for offer in self.on_return:
            offer(run)

    async def read(self, run: LiveRun, seq: int) -> Posted:
        """A message that has been taken, again."""
        if (box := self._boxes.get(run)) is not None and box.unlanded:
            await self.commits.committed()
        return await read_with_retry(self.store.messages.numbered, run.key, seq)

    def _add(self, run: LiveRun, name: str, payload: str, message_id: str | None) -> None:
        facts = run.facts
        if run.finished:
            raise RunEnded(
                f"Run {run.run_id!r} of DAG {run.dag_id!r} has ended as {run.state}, so no task could take the "
                "message. Post to a live run, or clear this one first."
            )
        if facts.messages >= MOST_MESSAGES:
            raise InvalidRequest(
                f"Run {run.run_id!r} has had {MOST_MESSAGES:,} messages, which is the most. Go on in a new run."
            )
        box, message = self._box(run), Posted(facts.messages + 1, name, payload, self.now())
        # First, since encrypting it can fail.
        self.commits.put(MESSAGES, self.store.messages.row(run.key, message, message_id))
        self._await_landing(box, message_id)
        if is_next := box.has_all(run, name):
            box.add(message)
        transitions = self.transitions()
        transitions.set_facts(run, facts._replace(messages=message.seq, unread=facts.unread + 1))
        transitions.changes.events.append((run.dag_id, run.run_id, None, -1, 0, Notice.POSTED.value, mask(name)))
        for offer in self.on_post:
            offer(run, name)
        if is_next and box.held > PAGE and name in box.queues:
            box.remove(name, oldest=False)
            box.whole.discard(name)

    async def _has_id(self, run: LiveRun, message_id: str) -> bool:
        if not run.facts.messages:
            return False
        return message_id in self._box(run).unlanded_ids or await self.store.messages.has_id(run.key, message_id)

    async def _fill(self, run: LiveRun, name: str, most: int) -> None:
        """The name's queue is empty, so none of its messages is taken meanwhile."""
        box, returns = self._box(run), None
        while returns != box.returns:
            returns = box.returns
            if box.unlanded:
                await self.commits.committed()
            found = await read_with_retry(self.store.messages.unread, run.key, name, most)
        for message in found:
            box.add(message)
        if len(found) < most:
            box.whole.add(name)

    def _await_landing(self, box: _Mailbox, message_id: str | None = None) -> None:
        box.unlanded += 1
        if message_id is not None:
            box.unlanded_ids.add(message_id)
        self.commits.then(partial(_landed, box, message_id))

    def _box(self, run: LiveRun) -> _Mailbox:
        if (box := self._boxes.get(run)) is None:
            box = self._boxes[run] = _Mailbox()
        return box

    def _forget(self, run: LiveRun) -> None:
        self._boxes.pop(run, None)


def is_too_late(task: LiveTask, posted_at: float) -> bool:
    return task.wait is not None and task.run.is_past(task.wait.deadline, posted_at)


def _landed(box: _Mailbox, message_id: str | None) -> None:
    box.unlanded -= 1
    box.unlanded_ids.discard(message_id)
