"""The messages that the model test posts, and what must hold of them."""

from collections import defaultdict
from contextlib import suppress
from itertools import count

from support.model.dags import MESSAGES, name_of

from aioflow import RunEnded


class Mail:
    def __init__(self):
        self._numbers = count()
        self._accepted = defaultdict(list)
        self._takers = defaultdict(dict)

    async def post(self, run, names):
        with suppress(RunEnded):
            for name in names:
                number = next(self._numbers)
                assert await run.post(name, number, id=str(number)), "messages: a new id was taken for a repeat"
                self._accepted[run.run_id].append(number)
                assert number % 3 or not await run.post(name, number, id=str(number)), "messages: an id counted twice"

    def forget(self, run_id):
        self._accepted.pop(run_id, None)
        self._takers.pop(run_id, None)

    async def check(self, run, graph, may_wait):
        info, tasks, stored = await run.info(), await run.tasks(), (await run.messages(limit=10_000)).items
        numbers = [each.payload for each in stored]
        assert len(set(numbers)) == len(numbers), f"messages: some of {numbers} are stored twice"
        assert set(self._accepted[run.run_id]) <= set(numbers), f"messages: run {run.run_id} has lost one"
        for name in MESSAGES:
            taken = [bool(each.taken_by) for each in stored if each.name == name]
            assert taken == sorted(taken, reverse=True), f"messages: a {name} was taken before an older one"
        now = {each.payload: name_of(each.taken_by) for each in stored if each.taken_by}
        assert self._takers[run.run_id].items() <= now.items(), f"messages: one was taken twice, and now by {now}"
        self._takers[run.run_id] = now
        unread = {each.name for each in stored if not each.taken_by}
        for each in tasks:
            step = graph.steps.get(name_of(each.task_id))
            if step is None or step.kind != "message":
                continue
            if each.state == "success" and (got := await run.xcom(each.task_id)):
                own = [number for number, taker in now.items() if taker == step.name]
                assert got["payload"] in own, f"messages: {step.name} has {got}, and took {own}"
            if each.state == "up_for_reschedule" and not (may_wait or info.held or step.upstream):
                # One that has its message may still wait for a slot, or for an undo.
                has_one = step.name in now.values()
                assert has_one or unread.isdisjoint(step.awaits), f"messages: {step.name} waits beside {unread}"
