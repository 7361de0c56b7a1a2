"""The processes that share a store."""

import time
from dataclasses import dataclass
from datetime import datetime

from aioflow.engine.api.base import EngineBase
from aioflow.engine.execution.peers.profile import Profile
from aioflow.store.process_identity import is_dead
from aioflow.store.queries.processes import Listed
from aioflow.store.records import moment, moment_if


@dataclass(frozen=True, slots=True)
class ProcessInfo:
    """One process of `engine.processes()`.

    - `role`: `leader`, `follower`, or `worker` for one that never leads.
    - `works`: false if it was given `work=False`.
    - `state`: `up`, `stopping`, or `silent` if it has not renewed its lease for half the lease's length.
    - `seen_at`: its last renewal. The leader has none.
    - `running`: how many attempts it holds, of its `parallelism`.
    - `queues`: those that it takes. Empty means all.
    - `dags`: how many it has loaded.
    - `problem`: why the leader gives it no work, or none of some DAGs. Empty if there is no such reason.
    """

    id: str
    host: str
    pid: int
    role: str
    works: bool
    state: str
    started_at: datetime
    seen_at: datetime | None
    parallelism: int
    running: int
    queues: tuple[str, ...]
    resources: tuple[str, ...]
    dags: int
    version: str
    problem: str


class ProcessMethods(EngineBase):
    async def processes(self) -> list[ProcessInfo]:
        """The leader, and then the others by age. A follower is listed soon after its start, and a client never."""
        session = self._running
        last_leader, rows = await session.store.processes.listing()
        others = [(Profile.load(row.profile), row) for row in rows]
        found, leader = [], None
        if last_leader is not None and not session.leads_briefly and await session.election.is_taken():
            leader = Profile.load(last_leader.profile)
            # It may still hold attempts from its time as a follower.
            held = sum(row.running for profile, row in others if profile.name == leader.name)
            found.append(_info(leader, last_leader._replace(running=last_leader.running + held), leader))
        for profile, row in sorted(others, key=lambda pair: pair[0].started_at):
            if (leader is None or profile.name != leader.name) and not is_dead(profile.identity):
                found.append(_info(profile, row, leader))
        return found


def _info(profile: Profile, row: Listed, leader: Profile | None) -> ProcessInfo:
    is_silent = row.seen_at and time.time() - row.seen_at > profile.lease / 2
    return ProcessInfo(
        id=profile.name,
        host=profile.host,
        pid=profile.pid,
        role="leader" if profile is leader else "follower" if profile.may_lead else "worker",
        works=profile.works,
        state="silent" if is_silent else "stopping" if profile.stopping else "up",
        started_at=moment(profile.started_at),
        seen_at=moment_if(row.seen_at),
        parallelism=profile.parallelism,
        running=row.running,
        queues=tuple(profile.queues),
        resources=tuple(profile.resources),
        dags=profile.dags,
        version=profile.version,
        problem=_problem(profile, leader) if leader and profile is not leader and profile.works else "",
    )


def _problem(profile: Profile, leader: Profile) -> str:
    if reason := profile.cannot_work_for(leader):
        return f"It {reason}."
    differing = sorted(dag_id for dag_id, code in profile.codes.items() if leader.codes.get(dag_id, code) != code)
    more = f" and {len(differing) - 1:,} more" if len(differing) > 1 else ""
    return f"It has other code than the leader for DAG {differing[0]!r}{more}." if differing else ""
