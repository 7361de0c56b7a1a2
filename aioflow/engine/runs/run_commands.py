"""Starting and cancelling runs, and pausing their DAG."""

from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from aioflow.engine.runs.catalog import OFFERED, Catalog, LiveDag
from aioflow.engine.runs.deploys import Deploys
from aioflow.engine.runs.lifecycle import RESERVED_ID, Runs
from aioflow.engine.runs.limits import Trigger
from aioflow.engine.runs.names import check_name
from aioflow.engine.runs.overlaps import Overlaps
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.runs.schedule_states import Schedules
from aioflow.engine.support.commands import command
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest, RunConflict
from aioflow.model.assets.partition import Partition, checked_key
from aioflow.model.params import ParamsDict, check_conf
from aioflow.model.runtime.run_facts import NO_RUN_FACTS, RunFacts
from aioflow.model.schedules.schedule import check_manual_date, manual_partition
from aioflow.model.schedules.timetable import iso
from aioflow.model.values import codec
from aioflow.secrets.masking import mask
from aioflow.store.queries.runs import ExistingRun

CANCELLED = "The run was cancelled."
MARKED_FAILED = "The run was marked as failed by hand."
_NO_CLAIM = nullcontext()


class RunCommands(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        run_cache: RunCache,
        deploys: Deploys,
        runs: Runs,
        schedules: Schedules,
        overlaps: Overlaps,
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._deploys = deploys
        self._runs = runs
        self._schedules = schedules
        self._overlaps = overlaps
        self.may_repeat_dates: set[str] = set()
        """The DAGs that are only being tried out."""

    @command("trigger")
    def trigger(
        self,
        dag_id: str,
        conf: str = "{}",
        run_id: str | None = None,
        logical_date: float | None = None,
        vouched: bool = False,
        dry_run: bool = False,
        partition_key: str | None = None,
        labels: Mapping[str, str] | None = None,
        run_after: float | None = None,
    ) -> Any:
        """`conf` is stored text, and `vouched` means that the sender has the DAG. The reply is the run's key and id."""
        live = self._catalog.dags.get(dag_id)
        needs_reads = run_id is not None or partition_key is not None or dry_run or (live and live.runs.overlap)
        if live is None or live.dag is None or needs_reads or self._one_per_date(live, logical_date):
            entries = [[conf, run_id]]
            return _only(
                self.trigger_many(dag_id, entries, logical_date, vouched, dry_run, partition_key, labels, run_after)
            )
        if live.plan.has_params:
            check_conf(live.dag, codec.decode(conf))
        self._check_date(live, logical_date)
        return self._create(live, conf, None, logical_date, None, labels, run_after)

    @command("trigger_many")
    async def trigger_many(
        self,
        dag_id: str,
        entries: list[list[Any]],
        logical_date: float | None = None,
        vouched: bool = False,
        dry_run: bool = False,
        partition_key: str | None = None,
        labels: Mapping[str, str] | None = None,
        run_after: float | None = None,
        queues: bool = False,
        schedule: str = "",
    ) -> list[list[Any]]:
        """Each entry is a `conf` and a run id or None. One that is refused changes nothing.

        With `queues`, the DAG's `overlap` does not apply. `schedule` is the named schedule of a child's parent.
        """
        live = await self._catalog.known(dag_id)
        stored_params = await self._stored_params(live, vouched) if live.dag is None else None
        run_ids = _given_ids(entries)
        dated = self._one_per_date(live, logical_date)
        claiming_date = self._claiming_date(dag_id, logical_date or 0) if dated else _NO_CLAIM
        async with claiming_date as taken, self._runs.claiming(dag_id, run_ids) as existing:
            fresh = []
            for conf, run_id in entries:
                if run_id not in existing:
                    fresh.append(Trigger(conf, run_id, logical_date, labels or {}, run_after))
            if fresh:
                self._check_date(live, logical_date)
            if fresh and partition_key is None and self._one_per_date(live, logical_date):
                self._check_date_is_free(dag_id, logical_date or 0, taken, len(fresh))
            partition = None if partition_key is None else await self._partition(live, partition_key, existing)
            for conf, run_id in entries:
                if run_id in existing:
                    _check_repeat(dag_id, run_id, existing[run_id], conf, logical_date)
                else:
                    _check_new(live, run_id, conf, stored_params)
            for row in existing.values():
                if (run := self._run_cache.runs.get(row.key)) is not None:
                    self.commits.confirm_with_commit(run)
            if dry_run:
                return []
            create = partial(self._create_asked, live, partition, schedule)
            overlaps = live.runs.overlap is not None and not queues and partition is None
            made = await self._overlaps.trigger(live, fresh, create) if overlaps else map(create, fresh)
            return _replies(entries, existing, iter(made))

    async def _stored_params(self, live: LiveDag, vouched: bool) -> ParamsDict | None:
        """For a DAG whose code is not here."""
        if not vouched and self._catalog.complete:
            version = await self.store.dags.version(live.dag_id)
            if live.dag is None and not version.startswith(OFFERED):
                raise AirflowNotFoundException(
                    f"DAG {live.dag_id!r} is no longer loaded. Restore it, or see whether its file fails "
                    "`aioflow check`."
                )
        structure = await self.store.dags.structure(live.dag_id) if live.dag is None else None
        return ParamsDict.from_description(structure["params"]) if structure else None

    async def run_on(self, dag_id: str, logical_date: float) -> str | None:
        """The id of a run that has this logical date."""
        await self.commits.committed()
        return await self.store.runs.id_on(dag_id, logical_date)

    def _one_per_date(self, live: LiveDag, logical_date: float | None) -> bool:
        checked = logical_date is not None and live.dag is not None and live.dag.dialect.checks_manual_dates
        return checked and live.dag_id not in self.may_repeat_dates

    @asynccontextmanager
    async def _claiming_date(self, dag_id: str, logical_date: float) -> AsyncIterator[str | None]:
        """Give the id of the run that has the date. No other trigger can take a free date meanwhile."""
        # No run can have an id with a line break in it.
        async with self._runs.claiming(dag_id, [f"\n{iso(logical_date)}"]):
            yield await self.run_on(dag_id, logical_date)

    def _check_date_is_free(self, dag_id: str, logical_date: float, taken: str | None, wanted: int) -> None:
        # The schedule and backfills claim no date, so one of them may have taken it while the store was read.
        theirs = (f"{kind}__{iso(logical_date)}" for kind in ("scheduled", "backfill"))
        taken = taken or next((run_id for run_id in theirs if (dag_id, run_id) in self._run_cache.by_id), None)
        if taken or wanted > 1:
            raise RunConflict(
                f"DAG {dag_id!r} {f'already has the run {taken!r}' if taken else 'can have only one run'} for the "
                f"logical date {iso(logical_date)}. Clear a run to repeat it, or give another date or none."
            )

    def _check_date(self, live: LiveDag, logical_date: float | None) -> None:
        dag = live.dag
        if dag and (dag.dialect.checks_undated_runs if logical_date is None else dag.dialect.checks_manual_dates):
            check_manual_date(dag, self.now() if logical_date is None else logical_date)

    async def _partition(self, live: LiveDag, key: str, existing: Iterable[str]) -> Partition:
        for run_id in existing:
            its = (await self._run_cache.find(live.dag_id, run_id)).partition
            if its is None or its.key != key:
                raise RunConflict(
                    f"DAG {live.dag_id!r} already has a run {run_id!r}, which is not for the partition {key!r}. "
                    "Give another run_id to start a new one."
                )
        # Without the DAG's code, the key meets the schedule when the run starts.
        return Partition(checked_key(key), untrusted=True) if live.dag is None else manual_partition(live.dag, key)

    def _create_asked(self, live: LiveDag, partition: Partition | None, schedule: str, asked: Trigger) -> list[Any]:
        conf, run_id, logical_date, labels, run_after = asked
        return self._create(live, conf, run_id, logical_date, partition, labels, run_after, schedule)

    def _create(
        self,
        live: LiveDag,
        conf: str,
        run_id: str | None,
        logical_date: float | None,
        partition: Partition | None,
        labels: Mapping[str, str] | None,
        run_after: float | None,
        schedule: str = "",
    ) -> list[Any]:
        if partition is not None and logical_date is None:
            logical_date = partition.date
        now = self.now()
        due = now if run_after is None else max(now, run_after)
        # To the microsecond, so that the date survives a trip through `datetime`.
        date = round(due, 6) if logical_date is None else float(logical_date)
        facts = NO_RUN_FACTS if partition is None else RunFacts(partition=partition)
        if labels:
            facts = facts._replace(labels=labels)
        if due > now:
            facts = facts._replace(delayed=True)
        run = self._runs.create(
            live, run_id, date, conf=conf, run_after=due if due > now else None, facts=facts, schedule=schedule
        )
        if logical_date is not None and live.dag is not None and self._one_per_date(live, logical_date):
            self._schedules.leave_out(live.dag, date)
        return [run.key, run.run_id]

    @command("cancel")
    async def cancel(self, dag_id: str, run_id: str, reason: str, stop_teardowns: bool = False) -> None:
        # A run with no reason would be judged by its leaves, which are skipped, and so succeed.
        reason = mask(str(reason or CANCELLED))
        self._runs.cancel(await self._run_cache.find(dag_id, run_id), reason, stop_teardowns)

    @command("fail_run")
    async def fail_run(self, dag_id: str, run_id: str) -> None:
        run = await self._run_cache.find(dag_id, run_id)
        self._runs.fail(run, MARKED_FAILED)

    @command("adopt_runs")
    async def adopt_runs(self, dag_id: str, keys: list[int]) -> int:
        """Release those of these runs that are held, and say how many."""
        live = await self._catalog.known(dag_id)
        await self._run_cache.load(keys)
        if live.dag is None:
            raise InvalidRequest(f"DAG {dag_id!r} is not loaded, so there is no new code to adopt. Start its engine.")
        held = [run for run in map(self._run_cache.runs.get, keys) if run is not None and run.facts.held]
        for run in held:
            self._deploys.fit(run, adopt=True)
        return len(held)

    @command("set_paused")
    async def set_paused(self, dag_id: str, paused: bool) -> None:
        await self._catalog.known(dag_id)
        self._catalog.pause(dag_id, paused)


def _given_ids(entries: list[list[Any]]) -> list[str]:
    run_ids = [run_id for _, run_id in entries if run_id is not None]
    for run_id in run_ids:
        check_name("run id", run_id)
        if run_id in (".", "..", "~"):
            raise InvalidRequest(f"The run id {run_id!r} has another meaning in a web address. Choose another.")
    return run_ids


def _check_repeat(dag_id: str, run_id: str, first: ExistingRun, conf: str, logical_date: float | None) -> None:
    if logical_date is not None and abs(first.logical_date - logical_date) > 1e-6:
        raise RunConflict(
            f"DAG {dag_id!r} already has a run {run_id!r}, with the logical date {iso(first.logical_date)}. "
            "Give that date to get the run, or another run_id to start a new one."
        )
    if first.conf != conf and codec.decode(first.conf) != codec.decode(conf):
        raise RunConflict(
            f"DAG {dag_id!r} already has a run {run_id!r}, with another conf. "
            "Give the same conf to get that run, or another run_id to start a new one."
        )


def _check_new(live: LiveDag, run_id: str | None, conf: str, stored_params: ParamsDict | None) -> None:
    if run_id is not None and RESERVED_ID.match(run_id):
        raise InvalidRequest(f"The run id {run_id!r} has the form of those that the engine makes. Choose another.")
    if stored_params is not None:
        stored_params.check(codec.decode(conf), live.dag_id)
    elif live.dag is not None and live.plan.has_params:
        check_conf(live.dag, codec.decode(conf))


def _replies(entries: list[list[Any]], existing: Mapping[str, ExistingRun], made: Iterator[Any]) -> list[list[Any]]:
    return [list(existing[run_id][:2]) if run_id in existing else next(made) for _, run_id in entries]


async def _only(replies: Awaitable[list[Any]]) -> Any:
    return next(iter(await replies), None)
