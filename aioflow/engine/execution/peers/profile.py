"""What a process says of itself in the store, and what follows from that for the tasks that it may take."""

import json
import os
import socket
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple, Self

from aioflow.engine.support.config import Config
from aioflow.model.operator import BaseOperator
from aioflow.store.process_identity import boot_id, own_identity

DEFAULT_QUEUE = "default"


class Needs(NamedTuple):
    """What a task asks of the process that runs it."""

    dag_id: str
    queue: str
    resources: frozenset[str]
    leader: bool = False
    """It makes durable calls, or is one. Those need the run's memory."""

    @classmethod
    def of(cls, task: BaseOperator, offered: Collection[str]) -> Self:
        """A parameter with a default is a need too if the leader `offered` it, or results would depend on the place."""
        signature = getattr(task, "signature", None)
        named = signature.keywords if signature is not None else ()
        resources = frozenset((*task.unfilled_parameters(), *(name for name in named if name in offered)))
        return cls(task.dag.dag_id, task.queue, resources)


class Profile(NamedTuple):
    """It is stored by its fields' names, and processes of other releases read it."""

    name: str
    """That of one `async with` block, whichever roles and leases it has had."""
    host: str
    boot: str
    pid: int
    identity: str
    version: str
    started_at: float
    may_lead: bool
    works: bool
    any_host: bool
    queues: Sequence[str]
    """Empty for every queue."""
    resources: Sequence[str]
    parallelism: int
    lease: float
    looks_up_secrets: bool = False
    """It was given `secrets=`, which may answer in place of the store."""
    dags: int = 0
    stopping: bool = False
    key: str = ""
    """A digest that only its secret key gives. A leader that is alone leaves this and the next empty."""
    codes: Mapping[str, str] = {}

    @classmethod
    def of(cls, config: Config, name: str, started_at: float) -> Self:
        return cls(
            name=name,
            host=socket.gethostname(),
            boot=boot_id(),
            pid=os.getpid(),
            identity=own_identity(),
            version=_version(),
            started_at=started_at,
            may_lead=config.lead,
            works=config.work is not False,
            any_host=bool(config.work),
            queues=sorted(config.work) if isinstance(config.work, frozenset) else [],
            resources=sorted(config.resources),
            parallelism=config.parallelism,
            lease=config.lease,
            looks_up_secrets=config.secrets is not None,
        )

    @classmethod
    def load(cls, text: str) -> Self:
        return cls(**{name: value for name, value in json.loads(text).items() if name in cls._fields})

    def dump(self) -> str:
        return json.dumps(self._asdict())

    @property
    def label(self) -> str:
        return f"{self.host}:{self.pid}"

    def cannot_work_for(self, leader: "Profile") -> str:
        """Why it gets no task at all, as the end of a sentence about it. Empty if it may get some."""
        if not self.works:
            return "has work=False"
        if self.version != leader.version:
            return f"has aioflow {self.version}, and the leader {leader.version}"
        if not self.any_host and (self.host, self.boot) != (leader.host, leader.boot):
            return "is on another host than the leader, and was not given work=True"
        if self.key and leader.key and self.key != leader.key:
            return "has another secret key than the leader; give both the same AIOFLOW_SECRET_KEY"
        if leader.looks_up_secrets and not self.looks_up_secrets:
            return "was not given secrets=, as the leader was, so it would find other connections and variables"
        return ""

    def cannot_take(self, needs: Needs, leader: "Profile", reserved: Collection[str]) -> str:
        """As above, for one kind of task. `reserved` are the queues that some process names."""
        if reason := self.cannot_work_for(leader):
            return reason
        if self is not leader:
            if self.stopping:
                return "is stopping"
            if needs.leader:
                return "does not lead, as a process must for durable calls"
            if needs.dag_id not in self.codes:
                return "does not have the DAG"
            if self.codes[needs.dag_id] != leader.codes.get(needs.dag_id):
                return "has other code for the DAG than the leader"
        if needs.queue not in self.queues and (self.queues or (needs.queue in reserved and not needs.leader)):
            return f"does not take the queue {needs.queue!r}"
        if missing := needs.resources.difference(self.resources):
            return f"lacks the resource {min(missing)!r}"
        return ""


@cache
def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("aioflow")
    except metadata.PackageNotFoundError:
        return "unknown"
