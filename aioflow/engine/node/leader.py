"""The one process that runs a home's work: its parts, wired together, and their start and stop."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from aioflow.engine.assets.asset_watchers import AssetWatchers
from aioflow.engine.assets.history import AssetHistory
from aioflow.engine.assets.links import AssetLinks
from aioflow.engine.assets.names import AssetNames
from aioflow.engine.assets.partition_queues import PartitionQueues
from aioflow.engine.assets.queues import AssetQueues
from aioflow.engine.assets.watcher_state import StateMirrors
from aioflow.engine.execution.attempts import Attempts
from aioflow.engine.execution.callbacks import Callbacks
from aioflow.engine.execution.execution import Execution
from aioflow.engine.execution.host import LocalHost
from aioflow.engine.execution.pools import Pools
from aioflow.engine.execution.reads import TaskReads
from aioflow.engine.execution.runners import Runners
from aioflow.engine.execution.state_stores import StateStores
from aioflow.engine.execution.stuck_work import StuckWork
from aioflow.engine.execution.suspects import Suspects
from aioflow.engine.execution.task_logs import TaskLogs
from aioflow.engine.execution.updates import Updates
from aioflow.engine.execution.variables import VariableCommands
from aioflow.engine.execution.watchdog import Watchdog
from aioflow.engine.node.activity import ActivityMeter
from aioflow.engine.node.dag_metadata import DagMetadata
from aioflow.engine.node.delays import Delays
from aioflow.engine.node.deployment import Deployment
from aioflow.engine.node.inbox import Inbox
from aioflow.engine.node.reloader import FolderWatcher, Reloader
from aioflow.engine.node.sharing import Sharing
from aioflow.engine.node.shutdown import Shutdown
from aioflow.engine.node.sources import Source
from aioflow.engine.node.tokens import Tokens
from aioflow.engine.runs.alarms import Alarms
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.child_runs import ChildRuns
from aioflow.engine.runs.deploys import Deploys
from aioflow.engine.runs.dispatcher import Dispatcher
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limit_use import LimitUse
from aioflow.engine.runs.limits import Limits
from aioflow.engine.runs.markers import Markers
from aioflow.engine.runs.notes import Notes
from aioflow.engine.runs.overflow import Overflow
from aioflow.engine.runs.overlaps import Overlaps
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.queued_alarms import QueuedAlarms
from aioflow.engine.runs.rejected_rows import RejectedRows
from aioflow.engine.runs.repairs import Repairs
from aioflow.engine.runs.retention import Retention, RunDeleter
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.runs.run_commands import RunCommands
from aioflow.engine.runs.run_limits import RunLimits
from aioflow.engine.runs.run_loader import RunLoader
from aioflow.engine.runs.schedule_states import Schedules
from aioflow.engine.runs.undos import UndoCode
from aioflow.engine.schedules.backfills import Backfills
from aioflow.engine.schedules.explain import Explainer
from aioflow.engine.schedules.file_runs import FileRuns
from aioflow.engine.schedules.lateness import Deadlines, LateRuns, Slas
from aioflow.engine.schedules.named_schedules import NamedSchedules
from aioflow.engine.schedules.scheduler import Scheduler
from aioflow.engine.schedules.unpause import Unpause
from aioflow.engine.steps.durable_calls import DurableCalls
from aioflow.engine.steps.nodes import StepNodes
from aioflow.engine.waits.commands import WaitCommands
from aioflow.engine.waits.depends_on_past import DependsOnPast
from aioflow.engine.waits.human_input import HumanInput
from aioflow.engine.waits.mailboxes import Mailboxes
from aioflow.engine.waits.message_sensors import MessageSensors
from aioflow.engine.waits.parked import Waits
from aioflow.engine.waits.signals import Signals
from aioflow.exceptions import EngineStopped
from aioflow.store.stored_secrets import StoredSecrets

P = TypeVar("P", bound=Part)

# Virtual time stands still for this many real seconds while a task runs. One that takes longer is taken to be blocked.
BUSY_LIMIT = 2.0
WORKER_BUSY_LIMIT = 10.0


def only_waits(execution: Execution) -> bool:
    limit = WORKER_BUSY_LIMIT if execution.remote else BUSY_LIMIT
    return bool(execution.sleeping) or time.monotonic() - execution.began > limit


class Leader:
    """This one only carries out commands and runs what they start, as a client does while no engine is running."""

    must_lead = False
    """Whether its engine refuses to start behind another leader."""

    def __init__(self, context: Context, source: Source, secrets: StoredSecrets, on_reply: Callable[[], None]) -> None:
        self.context = context
        self.source = source
        self.failure = context.background.failure
        self._parts: list[Part] = []
        self._unfollow: Callable[[], None] | None = None
        dispatcher = self.dispatcher = Dispatcher(context)
        add = self.add
        add(dispatcher.audit_trail)
        add(Tokens(context))

        catalog = self.catalog = add(Catalog(context, source.unpause))
        limits = self.limits = add(Limits(context, catalog))
        add(UndoCode(context, limits))
        alarms = self.alarms = add(Alarms(context))
        deploys = self.deploys = add(Deploys(context, catalog, alarms))
        run_cache = self.run_cache = add(RunCache(context, catalog, deploys, alarms))
        runs = self.runs = add(Runs(context, catalog, run_cache, deploys, alarms))
        schedules = self.schedules = add(Schedules(context, catalog))
        run_limits = self.run_limits = add(RunLimits(context, catalog, run_cache, runs, schedules, limits))
        overlaps = self.overlaps = add(Overlaps(context, run_cache, runs, limits, run_limits))
        self.run_commands = add(RunCommands(context, catalog, run_cache, deploys, runs, schedules, overlaps))

        logs = add(TaskLogs(context))
        host = self.host = limits.host = add(LocalHost(context, secrets, dispatcher, logs))
        runners = self.runners = add(Runners(context, catalog, host))
        watchdog, suspects = add(Watchdog(context)), add(Suspects(context))
        callbacks = self.callbacks = add(Callbacks(context, host, runners, watchdog, run_cache))
        attempts = self.attempts = add(
            Attempts(context, host, runners, runs, callbacks, logs, suspects, watchdog, limits)
        )
        deploys.on_hold.append(attempts.stop_sensors)
        pools = self.pools = add(Pools(context))
        self.stuck_work = add(StuckWork(context, catalog, callbacks))
        add(VariableCommands(context, secrets))
        self.state_stores = add(StateStores(context, run_cache))
        add(Updates(context, run_cache))
        add(TaskReads(context, catalog))
        self.repairs = add(
            Repairs(context, run_cache, deploys, runs, Markers(context, catalog, run_cache, host, runners.with_code))
        )
        self.child_runs = add(ChildRuns(context, catalog, run_cache, runs, self.run_commands, self.repairs, run_limits))
        add(RejectedRows(context, run_cache, runs, callbacks.revoke))

        waits = add(Waits(context, catalog, run_cache, host))
        attempts.on_park = waits.park
        mailboxes = self.mailboxes = add(Mailboxes(context, run_cache))
        add(MessageSensors(context, run_cache, deploys, waits, mailboxes))
        nodes = StepNodes(catalog, runners, limits)
        calls = add(DurableCalls(context, run_cache, deploys, attempts, waits, mailboxes, self.child_runs, nodes))
        self.stuck_work.other_warnings.append(calls.warnings)
        signals = add(Signals(context, run_cache, runs, waits))
        add(WaitCommands(context, run_cache, waits, signals))
        add(HumanInput(context, run_cache, waits))
        self.depends_on_past = add(DependsOnPast(context, catalog, run_cache, runs, waits))

        updates = add(AssetHistory(context, add(AssetNames(context, catalog))))
        partitions = add(PartitionQueues(context, schedules, runs))
        assets = self.assets = add(AssetQueues(context, schedules, runs, updates, partitions))
        attempts.on_asset_updates = assets.record

        self.backfills = add(Backfills(context, catalog, run_cache, deploys, runs, schedules))
        self.named_schedules = add(NamedSchedules(context, catalog, runs, self.run_commands, schedules, overlaps))
        self.slas = add(Slas(context, runs, alarms, callbacks))
        deadlines = add(Deadlines(context, runs, alarms, callbacks, catalog, host))
        self.slas.late_runs = deadlines.late_runs = add(LateRuns(context, runs))
        self.delays = add(
            Delays(context, catalog, schedules, self.named_schedules, attempts, self.stuck_work, run_limits)
        )
        add(ActivityMeter(context, self.stuck_work))
        add(Notes(context))
        add(LimitUse(context, run_cache, limits, run_limits))
        add(AssetLinks(context, catalog))
        add(RunDeleter(context, run_cache, deadlines.averaged))
        self.stuck_work.other_warnings.append(assets.warnings)
        unpause = add(Unpause(context, catalog, schedules, assets, self.named_schedules, host))
        self.explainer = add(Explainer(context, catalog, run_cache, attempts, pools, schedules, assets, run_limits))

        self.reloader = add(Reloader(context, source, secrets, catalog, runners, host))
        if source.path is not None:
            unpause.reload = self.reloader.reload
        self.metadata = add(DagMetadata(context, catalog, source))
        self._inbox = add(Inbox(context, dispatcher, on_reply))
        self._inbox.has_overlap = lambda dag_id: dag_id in catalog.dags and bool(catalog[dag_id].runs.overlap)
        self.sharing = add(
            Sharing(context, source, dispatcher, catalog, run_cache, runs, attempts, runners, suspects, limits)
        )
        self.explainer.no_process = self.sharing.obstacle
        add(Shutdown(context, attempts, callbacks))

    def add(self, part: P) -> P:
        self._parts.append(part)
        self.dispatcher.register(part)
        return part

    async def start(self) -> None:
        commits, background = self.context.commits, self.context.background
        await commits.restore()
        for part in self._parts:
            await part.restore()
        self.context.hub.leads = True
        await self.catalog.load(self.source.dags)
        # Not before all are loaded, or a run could miss the DAGs that it triggers.
        background.serve(commits.run())
        self._unfollow = self.context.clock.follow(self._is_idle)
        for part in self._parts:
            part.start()
        # Commands that were sent before this leader began go ahead of those that its own process is about to give.
        await self._inbox.take()
        background.serve(self._inbox.serve())
        await commits.committed()

    async def stop(self) -> None:
        context = self.context
        context.background.stopping = True
        try:
            if self._unfollow is not None:
                await asyncio.gather(*(part.drain() for part in self._parts))
        finally:
            if self._unfollow is not None:
                self._unfollow()
            context.timers.close()
            context.hub.leads = False
            await context.background.aclose()
            context.commits.close(
                EngineStopped("The engine has stopped. Make this call inside its `async with` block.")
            )
            for part in reversed(self._parts):
                await part.aclose()

    def _is_idle(self) -> bool:
        context = self.context
        if self.failure.done() or context.commits.fault is not None:
            return True
        if not context.commits.idle or context.background.busy or context.timers.overdue:
            return False
        running: list[Execution] = [*self.attempts.running, *self.callbacks.running]
        return all(each.ti is None or each.ti.stopping is None for each in self.attempts.running) and all(
            map(only_waits, running)
        )


class FullLeader(Leader):
    """It also acts on its own: it recovers runs, follows schedules, watchers and its folder, and prunes."""

    def __init__(self, context: Context, source: Source, secrets: StoredSecrets, on_reply: Callable[[], None]) -> None:
        super().__init__(context, source, secrets, on_reply)
        self.add(Deployment(context, source, self.catalog, self.metadata, self.pools))
        self.add(Scheduler(context, self.catalog, self.runs, self.schedules, self.assets, self.slas, self.overlaps))
        self.backfills.resumes_at_start = self.run_limits.recovers = True
        self.named_schedules.makes_runs = self.sharing.is_enabled = True
        self.stuck_work.other_warnings.append(self.sharing.warnings)
        self.stuck_work.other_warnings.append(self.named_schedules.warnings)
        self.explainer.named_schedules = self.named_schedules.explain
        states = self.add(StateMirrors(context, self.host, self.state_stores))
        watchers = self.add(AssetWatchers(context, self.catalog, self.runners, self.assets, states))
        self.reloader.while_loading = watchers.deferring_starts
        self.explainer.watcher_failure = watchers.explain_failure
        file_runs = self.add(FileRuns(context, self.catalog, self.runs, self.host))
        self.explainer.new_files = file_runs.explain
        self.stuck_work.other_warnings.append(file_runs.warnings)
        run_loader = self.add(RunLoader(context, self.catalog, self.run_cache, self.runs))
        self.add(Overflow(context, self.catalog, self.run_cache, run_loader))
        self.add(QueuedAlarms(context, self.run_cache, self.alarms, self.runs))
        if source.path is not None:
            self.add(FolderWatcher(context, self.reloader))
        if context.config.retain is not None:
            self.add(Retention(context, self.dispatcher, context.config.retain))
