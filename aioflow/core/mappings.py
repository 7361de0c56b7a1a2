"""Mapped tasks and groups in a run: sized once their input is settled, and made as there is room.

An instance whose key of a limit has its share of the queue is kept only as an index. So every key takes turns, for 4
bytes an item.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aioflow.core.admission import SlotRequests
from aioflow.core.changed_items import fail_if_outdated
from aioflow.core.facts import NO_FACTS
from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Mapping
from aioflow.core.records import MAPPED, KeyShare, LiveTask, MappedTask, MapProgress, adopt
from aioflow.core.trigger_rules import FAILED, RUN, SKIPPED, SUCCESS, UPSTREAM_FAILED
from aioflow.core.verdicts import is_done, judge
from aioflow.model.host import shrunk_input
from aioflow.model.states import FINISHED

if TYPE_CHECKING:
    from aioflow.core.transitions import Transitions

MAX_MAP_LENGTH = 10_000_000
# How many instances of one mapping may be queued before it stops making more.
QUEUED_AHEAD = 500
# Keys of limits divide those among themselves, so that all of them take turns. Each gets at least this many.
LEAST_OF_A_KEY = 4
# It stops making more once this many instances that have keys are queued.
KEYED_AHEAD = 20_000


class Mappings:
    def __init__(self, transitions: "Transitions") -> None:
        self.transitions = transitions
        # Work as large as a mapping, done a slice at a time. Each pins its run.
        self.jobs: OrderedDict[LiveRun, deque[Iterator[None]]] = OrderedDict()

    def enqueued(self, progress: MapProgress, task: LiveTask) -> None:
        if not task.slot_requests.keyed:
            progress.queued += 1
            return
        if (share := progress.shares.get(task.slot_requests)) is None:
            share = progress.shares[task.slot_requests] = KeyShare()
        share.queued += 1
        progress.keyed += 1

    def dequeued(self, progress: MapProgress, task: LiveTask) -> None:
        """An instance of a mapping has left the queue, which may make room for more."""
        if task.slot_requests.keyed:
            progress.keyed -= 1
            progress.shares[task.slot_requests].queued -= 1
            self._refill(progress, task.slot_requests)
        else:
            progress.queued -= 1
        has_more = not progress.opening and progress.opened < progress.length
        if has_more and progress.queued <= QUEUED_AHEAD // 2 and progress.keyed < KEYED_AHEAD:
            self.open(progress)

    def resolve(self, run: LiveRun, mapping: Mapping, changed: LiveTask | None = None) -> None:
        """Expand a mapping once its input is settled; after that, pass on what its instances share."""
        progress = run.map_progress.get(mapping) if run.map_progress else None
        if progress is not None:
            if progress.length and isinstance(changed, MappedTask) and changed.records:
                self._add_job(run, self._review_instances(changed))
            elif not progress.length and changed is not None:
                self._settle_unexpanded(changed)
            return
        first = run.task(mapping.nodes[0])
        alone = len(mapping.nodes) == 1
        verdict = judge(first) if alone else RUN
        if verdict is None:
            return
        if verdict != RUN and mapping.expansion.sources:
            self._collapse(run, mapping)
            return
        if not all(is_done(run, source) for source in mapping.sources):
            return
        problem = ""
        try:
            length = mapping.expansion.length(run)
        except Exception as error:
            length, problem = None, f"The mapping's input cannot be read: {error}"
        if length is not None and length > MAX_MAP_LENGTH:
            problem = f"A mapping of {length:,} is over the limit of {MAX_MAP_LENGTH:,}. Pass the items in batches."
        if problem or length == 0:
            for mapped_task in map(run.task, mapping.nodes):
                if not mapped_task.decided:
                    mapped_task.facts = mapped_task.facts._replace(length=length)
                    self.transitions.end(mapped_task, FAILED if problem else SKIPPED, problem)
        if problem or not length:
            self._collapse(run, mapping)
            return
        if verdict != RUN:
            first.facts = first.facts._replace(verdict=verdict)
        for mapped_task in map(run.task, mapping.nodes):
            mapped_task.facts = mapped_task.facts._replace(length=length, keyed_by_item=True)
            mapped_task.state = MAPPED
            self.transitions.save(mapped_task)
        self.open(self.widen(run, mapping, length))
        self._reuse_instances(run, mapping, length)

    def follow_input(self, progress: MapProgress) -> None:
        """A mapping with work left follows its input, which a cleared source or new code may have changed."""
        run, mapping = progress.run, progress.mapping
        mapped_tasks = run.mapped_tasks(mapping)
        if not progress.length or not all(is_done(run, source) for source in mapping.sources):
            return
        if not any(mapped_task.left and not mapped_task.facts.verdict for mapped_task in mapped_tasks):
            return
        for task in [task for mapped_task in mapped_tasks for task in mapped_task.unpacked]:
            run.stale |= fail_if_outdated(self.transitions, task)
        length = input_length(run, mapping)
        if length is not None and length < progress.length:
            length = self._keep_for_teardowns(mapped_tasks, length)
        if length is None or length == progress.length or length > MAX_MAP_LENGTH:
            return
        for mapped_task in mapped_tasks:
            mapped_task.state, mapped_task.facts = (
                MAPPED if length else "",
                mapped_task.facts._replace(length=length or None),
            )
            self.transitions.save(mapped_task)
        run.stale = True

    def _keep_for_teardowns(self, mapped_tasks: list[MappedTask], length: int) -> int:
        """How far a group can shrink without losing a teardown that is owed. Work that is kept with no item fails."""
        owed = [
            setup.index
            for teardown in mapped_tasks
            if teardown.node.operator.is_teardown
            for setups in mapped_tasks
            if setups.node in teardown.node.setups
            for setup in setups.instances
            if (setup.state == SUCCESS or setup.facts.outdated) and teardown.instance(setup.index).state not in FINISHED
        ]
        kept = max(length, max(owed, default=-1) + 1)
        for mapped_task in mapped_tasks:
            for task in map(mapped_task.instance, () if mapped_task.node.operator.is_teardown else range(length, kept)):
                if task.state not in FINISHED and task.attempt is None:
                    self.transitions.end(task, FAILED, str(shrunk_input()))
        return kept

    def widen(self, run: LiveRun, mapping: Mapping, length: int) -> MapProgress:
        """Make the counters expect `length` instances of each of the mapping's tasks, in place of one."""
        for mapped_task in run.mapped_tasks(mapping):
            node = mapped_task.node
            mapped_task.decided = True
            mapped_task.left, mapped_task.outcome = length, None
            mapped_task.pending -= node.inner_edges
            run.unfinished += length - 1
            for child in node.downstream:
                if child.mapping is not mapping:
                    run.task(child).pending += length - 1
        return self.add_progress(run, mapping, length)

    def add_progress(self, run: LiveRun, mapping: Mapping, length: int) -> MapProgress:
        run.map_progress = run.map_progress or {}
        progress = run.map_progress[mapping] = MapProgress(run, mapping, length)
        for mapped_task in run.mapped_tasks(mapping):
            mapped_task.progress = progress
        return progress

    def open(self, progress: MapProgress) -> None:
        progress.opening = True
        self._add_job(progress.run, self._open_instances(progress))

    def do_jobs(self, steps: int) -> None:
        jobs = self.jobs
        while jobs and steps > 0:
            run = next(iter(jobs))
            jobs.move_to_end(run)
            own = jobs[run]
            job = own.popleft()
            for _ in job:
                steps -= 1
                if steps <= 0:
                    own.append(job)
                    break
            else:
                steps -= 1
                run.unpin()
                self.transitions.touch(run)
                if not own:
                    del jobs[run]
            self.transitions.spread(run)

    def drop_jobs(self, run: LiveRun) -> None:
        for _ in self.jobs.pop(run, ()):
            run.unpin()
            # Or a run that has ended would stay in memory.
            self.transitions.touch(run)

    def _add_job(self, run: LiveRun, job: Iterator[None]) -> None:
        run.pin()
        self.jobs.setdefault(run, deque()).append(job)

    def _open_instances(self, progress: MapProgress) -> Iterator[None]:
        mapped_tasks, review = progress.run.mapped_tasks(progress.mapping), self.transitions.review
        while progress.opened < progress.length and progress.queued < QUEUED_AHEAD and progress.keyed < KEYED_AHEAD:
            index = progress.opened
            progress.opened += 1
            for mapped_task in mapped_tasks:
                review(mapped_task.instance(index))
            if progress.keyed:
                self._pass_over_if_full(progress, mapped_tasks, index)
            for _ in mapped_tasks:
                yield
        progress.opening = False

    def _pass_over_if_full(self, progress: MapProgress, mapped_tasks: list[MappedTask], index: int) -> None:
        """A key is known only once its instance is made. If the key has its share, just the index is kept."""
        tasks = [task for mapped_task in mapped_tasks if (task := mapped_task.records.get(index)) is not None]
        first = next((task for task in tasks if task.ticket and task.slot_requests.keyed), None)
        if first is None or len(tasks) < len(mapped_tasks) or not all(map(_is_new, tasks)):
            return
        share = progress.shares[first.slot_requests]
        if share.later or share.queued > _share_size(progress):
            share.later.append(index)
            for mapped_task, task in zip(mapped_tasks, tasks, strict=True):
                if task.ticket:
                    self.transitions.admission.take_back(task)
                    self.dequeued(progress, task)
                del mapped_task.records[index]

    def _refill(self, progress: MapProgress, requests: SlotRequests) -> None:
        share = progress.shares[requests]
        if share.opening:
            return
        if share.later and share.queued <= _share_size(progress) // 2:
            share.opening = True
            self._add_job(progress.run, self._open_passed_over(progress, share, requests))
        elif not share.queued:
            del progress.shares[requests]

    def _open_passed_over(self, progress: MapProgress, share: KeyShare, requests: SlotRequests) -> Iterator[None]:
        mapped_tasks, review = progress.run.mapped_tasks(progress.mapping), self.transitions.review
        while share.later and share.queued < _share_size(progress):
            index = share.later[share.opened]
            share.opened += 1
            if share.opened == len(share.later):
                del share.later[:]
                share.opened = 0
            for mapped_task in mapped_tasks:
                review(mapped_task.instance(index))
                yield
        share.opening = False
        self._refill(progress, requests)

    def _review_instances(self, mapped_task: MappedTask) -> Iterator[None]:
        for task in mapped_task.unpacked:
            self.transitions.review(task)
            yield

    def _collapse(self, run: LiveRun, mapping: Mapping) -> None:
        """With nothing to expand over, each of the tasks ends as one instance with index -1."""
        self.add_progress(run, mapping, 0)
        self._reuse_instances(run, mapping, 0)
        for node in mapping.nodes:
            self._settle_unexpanded(run.task(node))

    def _reuse_instances(self, run: LiveRun, mapping: Mapping, length: int) -> None:
        """Instances from before a clearing keep their tries if the mapping still reaches their index."""
        for mapped_task in run.mapped_tasks(mapping) if run.detached else ():
            former = run.take_detached(mapped_task.task_id)
            for task in former:
                if task.index < length:
                    adopt(mapped_task, task)
                    mapped_task.records[task.index] = task
                    task.decided = False
                    # The clearing has already written most of them as they are to be.
                    if task.state or task.xcom or task.started_at or task.ended_at:
                        task.state, task.started_at, task.ended_at = "", 0.0, 0.0
                        task.facts = task.facts._replace(item="", outdated=False, lacks=())
                        run.replace_xcom(task, None)
                        self.transitions.save(task)
                elif task.state != "removed":
                    self.transitions.record(task, "removed")
            run.detach(task for task in former if task.index >= length)

    def _settle_unexpanded(self, mapped_task: LiveTask) -> None:
        if mapped_task.decided or (verdict := judge(mapped_task)) is None:
            return
        run, mapping = mapped_task.run, mapped_task.node.mapping
        assert mapping is not None
        if verdict in (RUN, SKIPPED) and input_length(run, mapping) == 0:
            mapped_task.facts, verdict = mapped_task.facts._replace(length=0), SKIPPED
        elif verdict == RUN:
            skipped = all(run.task(source).state == SKIPPED for source in mapping.sources)
            verdict = SKIPPED if skipped and len(mapping.nodes) > 1 else UPSTREAM_FAILED
        self.transitions.end(mapped_task, verdict)


def _share_size(progress: MapProgress) -> int:
    return max(QUEUED_AHEAD // len(progress.shares), LEAST_OF_A_KEY)


def _is_new(task: LiveTask) -> bool:
    """Whether making the instance again would lose nothing."""
    untouched = not (task.state or task.try_number or task.dirty or task.xcom) and task.facts is NO_FACTS
    return untouched and task.pending == task.node.inner_edges and task.decided == bool(task.ticket)


def input_length(run: LiveRun, mapping: Mapping) -> int | None:
    """None if the input is absent or cannot be read."""
    try:
        length: int | None = mapping.expansion.length(run)
    except Exception:
        return None
    return length
