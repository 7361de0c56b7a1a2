"""The random DAG's undos, and what must hold of them. Work counts from the event of its success."""

from collections import defaultdict
from dataclasses import dataclass

from support.model import insides
from support.model.dags import name_of

from aioflow import task


def is_undo(task_id):
    return ":undo" in (task_id or "")


@dataclass
class Work:
    of: object
    key: str
    undo: str = ""
    """The state of its undo, once that has begun."""


class Undos:
    def __init__(self, world):
        self._world = world
        self._keys = {}
        # By run and then by result, in the order of success.
        self._standing = defaultdict(dict)
        self._reversed_keys = set()
        self._begun = set()
        self._unexplained = {}
        self._results = {}
        self._by_undo = {}
        self._calls = []

    def task_for(self, rng):
        failures, seconds = rng.choice([0, 0, 0, 1, 2]), rng.choice([0, 5, 50])

        @task(retries=rng.choice([0, 1]), retry_delay=rng.choice([1, 100]))
        async def undo(result, ti):
            world = self._world
            self._results[ti.run_id, name_of(ti.task_id), ti.try_number] = result
            self._calls.append((ti.run_id, ti.task_id, world.clock.now(), world.running_in(ti.run_id)))
            await insides.sleep(ti, seconds)
            if ti.try_number <= failures and not world.healed:
                raise ValueError("planned")

        return undo

    def note_work(self, call):
        if call.step.has_undo:
            self._keys[call.of] = call.key

    def was_begun(self, of):
        return of[:4] in self._begun

    def expect_undo(self, of):
        """Nobody asked to clear this success. Its undo may have begun in the same commit, with its event to come."""
        self._unexplained[of[:4]] = of

    def is_reversed(self, key):
        return key in self._reversed_keys

    def forget(self, run_id):
        self._standing.pop(run_id, None)
        self._reversed_keys -= {key for of, key in self._keys.items() if of.run_id == run_id}
        self._begun = {of for of in self._begun if of[0] != run_id}
        for notes in (self._keys, self._results, self._by_undo):
            for key in [key for key in notes if key[0] == run_id]:
                del notes[key]

    def work_event(self, of, state, reason, earned):
        standing = self._standing[of.run_id]
        if state == "running":
            begun = [str(work.of) for work in standing.values() if work.undo in ("running", "up_for_retry")]
            assert not begun, f"undo: {of} started during the undo of {begun}"
        if state == "success" and "by hand" in reason:
            for work in standing.values():
                work.undo = "" if work.of[:4] == of[:4] else work.undo
        if earned and of in self._keys:
            key = self._keys[of]
            assert key not in self._reversed_keys, f"undo: {of} ran under a key that had been undone"
            # The same key is the same work.
            self._standing[of.run_id] = {result: work for result, work in standing.items() if work.key != key}
            self._standing[of.run_id][str(of)] = Work(of, key)
            self._begun.discard(of[:4])

    def undo_event(self, event, state):
        name, standing = (event.run_id, name_of(event.task_id)), self._standing[event.run_id]
        owner, _, index = name_of(event.task_id).rpartition(":")[0].partition(":")
        owner, _, iteration = owner.partition("@")
        instance = event.run_id, owner, int(iteration or 0), int(index or -1)
        self._begun.add(instance)
        self._unexplained.pop(instance, None)
        if state == "running" and (result := self._results.get((*name, event.try_number))) is not None:
            assert result in standing, f"undo: {name} got {result}, and only {list(standing)} stand"
            work = self._by_undo[name] = standing[result]
            assert work.of[:4] == instance, f"undo: {name} got the result of {work.of}"
            later = list(standing.values())[list(standing).index(result) + 1 :]
            waiting = [str(each.of) for each in later if not each.undo]
            assert work.undo or not waiting, f"undo: {result} was undone before {waiting}"
        work = self._by_undo.get(name)
        if work is None or standing.get(str(work.of)) is not work:
            # Its code has not run, as when a deploy has dropped that.
            own = [each for each in standing.values() if each.of[:4] == instance and not each.undo]
            work = self._by_undo[name] = own[-1] if own and state else None
        if work is None:
            assert state in (None, "skipped"), f"undo: {name} is {state}, and has nothing to undo"
        elif state == "success":
            del standing[str(work.of)]
            self._reversed_keys.add(work.key)
        elif state == "skipped":
            work.undo = ""
            del self._by_undo[name]
        else:
            work.undo = state or "cleared"

    def run_event(self, run_id, state, stopped):
        left = {str(work.of): work.undo for work in self._standing[run_id].values()}
        if state == "failed" and not stopped:
            assert set(left.values()) <= {"failed"}, f"undo: run {run_id} has failed, with {left}"
        if state == "success":
            assert not any(left.values()), f"undo: run {run_id} has succeeded, with {left}"

    def check_calls(self, past_timeout):
        for of in self._unexplained.values():
            raise AssertionError(f"finished: {of} had succeeded, and nobody asked to clear it")
        calls, self._calls = self._calls, []
        for run_id, task_id, at, beside in calls:
            beside = [str(call.of) for call in beside if not (call.stopped and past_timeout(run_id, at))]
            assert not beside, f"undo: {task_id} began while {beside} still ran"
