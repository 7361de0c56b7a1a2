"""Makes one run for each new file. The run and the row that says so share a commit, so a crash repeats neither.

A file's version leaves out its inode, and a missing file is remembered for 30 days. So a remount, or a share that is
briefly gone, repeats no run.
"""

import logging
from collections.abc import Sequence
from itertools import chain

from aioflow.engine.execution.host import LocalHost
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.clock import Timer
from aioflow.engine.support.log import log
from aioflow.engine.support.pacing import paced
from aioflow.model.host import ambient
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.schedules.files import Arrival, FileScan, FileTimetable
from aioflow.model.schedules.schedule import bounds_of
from aioflow.model.schedules.timetable import Bounds, iso
from aioflow.model.support.tracebacks import summarise
from aioflow.model.values import codec
from aioflow.store.queries.seen_files import file_key
from aioflow.store.records import in_words
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import SEEN_FILES

# How many runs one commit makes.
PAGE = 200
SWEEP_EVERY = 86400
# A file that is missing is still remembered for this long, since its folder may only be unmounted.
REMEMBER_MISSING = 30 * 86400


class _Feed:
    """One DAG's scan."""

    def __init__(self, live: LiveDag, timetable: FileTimetable, bounds: Bounds) -> None:
        self.live = live
        self.timetable = timetable
        self.bounds = bounds
        self.scan: FileScan
        self.timer: Timer | None = None
        self.busy = self.closed = False
        self.error = ""
        self.next_sweep = 0.0

    def close(self) -> None:
        self.closed = True
        self.scan.close()
        if self.timer is not None:
            self.timer.cancel()


class FileRuns(Part):
    def __init__(self, context: Context, catalog: Catalog, runs: Runs, host: LocalHost) -> None:
        super().__init__(context)
        self._runs = runs
        self._host = host
        self._feeds: dict[str, _Feed] = {}
        self._started = False
        catalog.on_change.append(self._dag_changed)

    def start(self) -> None:
        self._started = True
        for feed in self._feeds.values():
            self._plan(feed)

    async def aclose(self) -> None:
        while self._feeds:
            self._feeds.popitem()[1].close()

    def explain(self, live: LiveDag) -> str:
        """Nothing, for a DAG with another schedule."""
        if (feed := self._feeds.get(live.dag_id)) is None:
            return ""
        name, now, (earliest, latest, _) = f"DAG {live.dag_id!r}", self.now(), feed.bounds
        if latest is not None and now > latest:
            return f"{name} takes no more files, since its end_date, {in_words(latest)}, has passed."
        when = f", from its start_date, {in_words(earliest)}" if earliest is not None and now < earliest else ""
        failure = f" Its last look failed with {feed.error}" if feed.error else ""
        return f"{name} runs for each file that has finished arriving, by {feed.timetable.summary}{when}.{failure}"

    def warnings(self) -> list[str]:
        return [
            f"DAG {dag_id!r} gets no new files, since its last look for them failed with {feed.error}"
            for dag_id, feed in self._feeds.items()
            if feed.error
        ]

    def _dag_changed(self, live: LiveDag) -> None:
        dag, feed = None if live.paused else live.dag, self._feeds.get(live.dag_id)
        if feed is not None and (dag is None or dag.timetable != feed.timetable or bounds_of(dag) != feed.bounds):
            self._feeds.pop(live.dag_id).close()
        if dag is not None and isinstance(dag.timetable, FileTimetable) and live.dag_id not in self._feeds:
            new = self._feeds[live.dag_id] = _Feed(live, dag.timetable, bounds_of(dag))
            new.scan = dag.timetable.scan(self._host, lambda: self._plan(new))
            self._plan(new)

    def _plan(self, feed: _Feed) -> None:
        if feed.busy or feed.closed or not self._started:
            return
        when = max(feed.scan.next_look, feed.bounds.earliest or 0)
        if feed.timer is None or feed.timer.when != when:
            if feed.timer is not None:
                feed.timer.cancel()
            feed.timer = self.timers.call_at(when, self._due, feed)

    def _due(self, feed: _Feed) -> None:
        feed.timer = None
        if self._is_open(feed):
            feed.busy = True
            self.background.spawn(self._step(feed))

    def _is_open(self, feed: _Feed) -> bool:
        ended = feed.bounds.latest is not None and self.now() > feed.bounds.latest
        return not (feed.closed or ended or self.background.stopping)

    async def _step(self, feed: _Feed) -> None:
        ambient.set(self._host)
        try:
            arrivals = await feed.scan.look()
        except Exception as error:
            if (summary := summarise(error)) != feed.error:
                log(logging.ERROR, "new files cannot be looked for", dag_id=feed.live.dag_id, reason=summary)
            feed.error = summary
        else:
            feed.error = ""
            for first in range(0, len(arrivals), PAGE):
                await self._make_runs(feed, arrivals[first : first + PAGE])
            if feed.scan.listings and self.now() >= feed.next_sweep:
                await self._sweep(feed)
        feed.busy = False
        self._plan(feed)

    async def _make_runs(self, feed: _Feed, arrivals: Sequence[Arrival]) -> None:
        if not self._is_open(feed):
            return
        live, keys = feed.live, [list(map(file_key, arrival.names)) for arrival in arrivals]
        # The read must see every run that has been made, also by a scan that this one has replaced.
        await self.commits.committed()
        seen = await read_with_retry(self.store.seen_files.versions, live.dag_id, list(chain(*keys)))
        if not self._is_open(feed):
            return
        # A path that the DAG's params refuse then fails its own run.
        date, facts = round(self.now(), 6), RunFacts(unchecked=live.plan.has_params)
        for its_keys, arrival in zip(keys, arrivals, strict=True):
            unrecorded = [key for key in its_keys if seen.get(key) != arrival.version]
            if unrecorded == its_keys:
                run_id = f"asset_triggered__{iso(date)}__file{self._runs.next_key}"
                conf = codec.encode({"path": arrival.path})
                self._runs.create(live, run_id, date, conf=conf, run_type="asset_triggered", facts=facts)
            for key in unrecorded:
                self.commits.put(SEEN_FILES, (live.dag_id, key, arrival.version, 0.0))

    async def _sweep(self, feed: _Feed) -> None:
        """Forget the files that have long been gone, so that the table does not grow for ever."""
        dag_id, now, after = feed.live.dag_id, self.now(), ""
        feed.next_sweep = now + SWEEP_EVERY
        present = {file_key(name) async for name in paced(feed.scan.present())}
        await self.commits.committed()
        while (rows := await read_with_retry(self.store.seen_files.page, dag_id, after, 1000)) and not feed.closed:
            for key, version, missing_since in rows:
                since = 0.0 if key in present else missing_since or now
                if since and now - since >= REMEMBER_MISSING:
                    self.commits.drop(SEEN_FILES, dag_id, key)
                elif since != missing_since:
                    self.commits.put(SEEN_FILES, (dag_id, key, version, since))
            after = rows[-1].file
