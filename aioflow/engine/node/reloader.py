"""Keeps a leader's DAGs in step with the file or folder that they came from."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from aioflow.core.plan import Node
from aioflow.engine.execution.runners import Runner, Runners
from aioflow.engine.node.sources import Source
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support import freshness
from aioflow.engine.support.commands import command
from aioflow.engine.support.log import log
from aioflow.engine.support.pacing import paced
from aioflow.exceptions import InvalidRequest
from aioflow.model.dag import DAG
from aioflow.model.host import Host
from aioflow.model.runtime.attempt import Outcome, run_attempt
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.support.backoff import backoff
from aioflow.model.support.shielding import shielded
from aioflow.model.support.tracebacks import summarise
from aioflow.store.retry import read_with_retry
from aioflow.store.stored_secrets import StoredSecrets

if TYPE_CHECKING:
    from aioflow.loading.dag_file import DagFile, Origin

# Real seconds between looks. A folder that is slow to read is read less often, so that it costs under 1% of a core.
SHORTEST_PAUSE = 2.0
LONGEST_PAUSE = 10.0
LONGEST_RETRY_PAUSE = 15.0
# Running every Airflow file again takes at most this share of the time, unless that would mean a longer pause.
REREAD_SHARE = 0.02
LONGEST_REREAD_PAUSE = 600.0


class Reloader(Part):
    def __init__(
        self, context: Context, source: Source, secrets: StoredSecrets, catalog: Catalog, runners: Runners, host: Host
    ) -> None:
        super().__init__(context)
        self._source = source
        self._secrets = secrets
        self._catalog = catalog
        self._runners = runners
        self._host = host
        self.while_loading: Callable[[], AbstractContextManager[None]] = nullcontext
        runners.wrap = self._wrap
        self._turn = asyncio.Lock()
        self._renewing: dict[str, asyncio.Future[None]] = {}
        self._trouble = ""

    def start(self) -> None:
        self.background.spawn(self._store_writes())

    @command("reload")
    async def reload_now(self) -> list[str]:
        if self._source.path is None:
            raise InvalidRequest("The engine was given DAG objects, so there is nothing to reload. Give it a folder.")
        return await self.reload(patient=False)

    def _wrap(self, node: Node, runner: Runner) -> Runner:
        origin = node.operator.dag.origin
        is_ours = origin is not None and origin.isolated and self._source.folder is not None
        return partial(self._from_fresh_file, runner) if is_ours else runner

    async def _from_fresh_file(self, runner: Runner, ti: TaskInstance) -> Outcome:
        """A try that begins gets the current release, and a sensor in the engine the file's current values."""
        if ti.wait is None:
            in_engine = not ti.task.is_remote
            if (dag := self._catalog[ti.dag_id].dag) is not None and self._is_outdated(dag, in_engine):
                await self._renew(dag.origin)
                await self._runners.until_trusted()
                dag = self._catalog[ti.dag_id].dag
            if dag is not None and dag is not ti.task.dag and (task := dag.task_dict.get(ti.task_id)) is not None:
                ti.task = task if task.loop_group is None else task.in_iteration(ti.task.loop_iteration)
                runner = self._runners.in_process if in_engine and task.is_remote else runner
        if runner is run_attempt:
            ti.handle.start_timeout()
        return await runner(ti)

    def _is_outdated(self, dag: DAG, in_engine: bool) -> bool:
        folder, origin = self._source.folder, dag.origin
        assert folder is not None
        return freshness.is_stale(folder.loaded_at(origin)) if in_engine else origin.release != folder.release()

    async def _renew(self, origin: "Origin") -> None:
        """All that ask meanwhile share one pass, which no caller can cut short."""

        async def renew() -> None:
            folder = self._source.folder
            assert folder is not None
            with self._logging_trouble():
                if origin.release != folder.release() or not folder.loaded_at(origin):
                    await self.reload()
                else:
                    await self._reread([origin.file])
            self._renewing.pop(origin.file).set_result(None)

        if origin.file not in self._renewing:
            self._renewing[origin.file] = asyncio.get_running_loop().create_future()
            self.background.spawn(renew())
        await shielded(self._renewing[origin.file])

    async def watch(self) -> None:
        pause = SHORTEST_PAUSE
        while True:
            await asyncio.sleep(pause)
            with self._logging_trouble():
                await self.reload()
                pause = pause_between_looks(self._source)

    async def reread_sound_files(self) -> None:
        """Any Airflow file may read the clock, a file or a server to decide which DAGs and tasks there are."""
        spent = 0.0
        while True:
            await asyncio.sleep(max(freshness.FRESH_SECONDS, min(spent / REREAD_SHARE, LONGEST_REREAD_PAUSE)))
            spent = await self._reread_those(lambda loaded: not loaded.errors and freshness.is_stale(loaded.loaded_at))

    async def retry_broken_files(self) -> None:
        """A file may have failed only because a server was away. It is tried apart, so that it delays no other."""
        failures, spent = 0, 0.0
        while True:
            pause = backoff(failures, SHORTEST_PAUSE, LONGEST_RETRY_PAUSE)
            await asyncio.sleep(max(pause, min(spent * 10, 4 * LONGEST_RETRY_PAUSE)))
            spent = await self._reread_those(_is_broken)
            failures = failures + 1 if spent else 0

    async def _reread_those(self, chosen: Callable[["DagFile"], bool]) -> float:
        """Gives the seconds that it took."""
        assert self._source.folder is not None
        files = [file for file, loaded in self._source.folder.isolated.items() if chosen(loaded)]
        if not files:
            return 0
        began = time.monotonic()
        with self._logging_trouble():
            await self._reread(files)
        return time.monotonic() - began

    async def _reread(self, files: list[str]) -> None:
        if await self._source.reread(self._secrets, files):
            await self.reload()
        await self._store_writes()

    async def _store_writes(self) -> None:
        """A variable that has changed since the file loaded keeps its newer value."""
        for key, write in self._source.folder.take_writes().items() if self._source.folder else ():
            with self._logging_trouble():
                if self._secrets.variable(key) == write.before:
                    await write.store(key, self._host.request)

    @contextmanager
    def _logging_trouble(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if summarise(error) != self._trouble and not self.background.stopping:
                log(logging.ERROR, "the DAG files cannot be read again", reason=summarise(error))
            self._trouble = summarise(error)

    async def reload(self, expired: Collection[str] = (), patient: bool = True) -> list[str]:
        """Give the ids of the DAGs that were added, replaced or removed. The files `expired` load even if unchanged."""
        source = self._source
        async with self._turn:
            if self.background.stopping:
                return []
            changes = await source.refresh(self._secrets, expired, patient)
            await self._store_writes()
            self._runners.forget(changes.files)
            for dag_id in changes.removed:
                log(logging.WARNING, "a DAG is gone from its file; its runs wait for it", dag_id=dag_id)
                self._catalog.remove(dag_id)
            if changes.updated:
                with self._catalog.together(), self.while_loading():
                    async for dag in paced(changes.updated):
                        old = self._catalog[dag.dag_id].dag
                        routine = old is not None and old.origin.edition == dag.origin.edition
                        await self._load(dag, logging.DEBUG if routine else logging.INFO)
            return sorted([*changes.removed, *(dag.dag_id for dag in changes.updated)])

    async def _load(self, dag: DAG, level: int) -> None:
        try:
            await read_with_retry(self._catalog.load, [dag])
        except Exception as error:
            log(logging.ERROR, "a DAG did not load", dag_id=dag.dag_id, reason=summarise(error))
        else:
            log(level, "a DAG was loaded", dag_id=dag.dag_id)


def pause_between_looks(source: Source) -> float:
    scan = source.folder.scan_seconds if source.folder else 0
    return max(SHORTEST_PAUSE, min(scan * 200, LONGEST_PAUSE), scan * 10)


def _is_broken(loaded: "DagFile") -> bool:
    """A timetable that has overrun waits for the next routine load, since each further try may hold up the loop."""
    return bool(loaded.errors) or (loaded.delegate is not None and loaded.delegate.has_crashed())


class FolderWatcher(Part):
    def __init__(self, context: Context, reloader: Reloader) -> None:
        super().__init__(context)
        self._reloader = reloader

    def start(self) -> None:
        self.background.serve(self._reloader.watch())
        self.background.serve(self._reloader.reread_sound_files())
        self.background.serve(self._reloader.retry_broken_files())
