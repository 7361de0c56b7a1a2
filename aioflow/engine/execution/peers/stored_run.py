"""A run as an attempt outside the leader reads it: from what came with its job, or else from the store."""

import concurrent.futures
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from aioflow.core.admission import Admission
from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Plan
from aioflow.core.rebuild import rebuild
from aioflow.core.transitions import Shell, Transitions
from aioflow.engine.execution.peers.lease import Lease, SideStore
from aioflow.engine.execution.peers.protocol import Job
from aioflow.engine.execution.workers.remote import RemoteRun, read_run
from aioflow.model.host import on_loop
from aioflow.model.runtime.pending import WouldBlock
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.store.retry import read_with_retry

if TYPE_CHECKING:
    from aioflow.engine.execution.peers.hosting import HostedAttempt

_OUTDATED = "A result that this try reads was cleared or renamed before it had read it."
_NO_STORE = "This try could not read its run from the store."
_OF_ONE_INSTANCE = ("xcom", "lacks_result")
_OF_ONE_TASK = (*_OF_ONE_INSTANCE, "mapped_xcoms", "input_length", "input_item", "task_states")


class StoredRunData(RemoteRun):
    """It needs no leader, so an attempt goes on while there is none."""

    attempt: "HostedAttempt"

    def __init__(self, job: Job, plan: Plan, side: SideStore, lease: Lease) -> None:
        no_link: Any = None
        super().__init__(job.run.copy, no_link)
        self._job = job
        self._plan = plan
        self._side = side
        self._lease = lease

    @property
    def facts(self) -> RunFacts:
        return self._job.run.facts

    def _ask(self, name: str, *args: Any) -> Any:
        job, attempt = self._job, self.attempt
        if name in _OF_ONE_INSTANCE and (xcom := job.results.get((args[0], args[2]))) is not None:
            return xcom.get(args[1]) if name == "xcom" else False
        if name.startswith("input_") and (name, *args) in job.items:
            return job.items[name, *args]
        if not attempt.released and attempt.ti.preparing and on_loop():
            raise WouldBlock("This value comes from the store.")
        reading = self._side.submit(read_with_retry(self._read, name, args))
        while self._lease.is_trusted():
            with suppress(concurrent.futures.TimeoutError):
                is_current, value = reading.result(0.1)
                return value if is_current else attempt.give_back(_OUTDATED)
        reading.cancel()
        attempt.give_back(_NO_STORE)

    async def _read(self, name: str, args: tuple[Any, ...]) -> tuple[bool, Any]:
        """The leader's own classes answer, from a run that holds only the rows which the question concerns."""
        store = self._side.store
        task_id = args[0] if name in _OF_ONE_TASK else "" if name == "state" else None
        index = args[2] if name == "xcom" else None
        stored = await store.runs.part(self._job.run.key, task_id, index)
        if stored is None:
            return False, None
        run = await store.codec.run(stored, self._plan.on(self.logical_date))
        try:
            if name == "state":
                return True, run.state
            if name != "task_states" and self._has_lost_results(run):
                return False, None
            # Only a running run is set going.
            run.state = "queued"
            rebuild(Transitions(Admission(0), Shell()), run, run.plan)
            return True, read_run(run, name, args)
        finally:
            run.dissolve()

    def _has_lost_results(self, run: LiveRun) -> bool:
        """The leader keeps such results for its own attempts. The store does not, so this one must start again."""
        if run.facts.original_ids != self.facts.original_ids:
            return True
        began = self._job.started_at
        return run.facts.clears_under_way != self.facts.clears_under_way and any(
            task.facts.cleared and not 0 < task.ended_at <= began for task in run.records()
        )
