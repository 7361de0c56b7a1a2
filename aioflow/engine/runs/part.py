"""What every part of a leader is built on. A part gets this context, and by name the few other parts that it uses."""

from aioflow.core.admission import Admission
from aioflow.core.live_run import LiveRun
from aioflow.core.transitions import Shell, Transitions
from aioflow.engine.events.stream import EventHub
from aioflow.engine.runs.commits import Commits
from aioflow.engine.support.background import Background
from aioflow.engine.support.clock import Clock, Timers
from aioflow.engine.support.config import Config
from aioflow.store.election import Election
from aioflow.store.store import Store


class Context:
    def __init__(self, config: Config, clock: Clock, store: Store, hub: EventHub, election: Election) -> None:
        self.config = config
        self.clock = clock
        self.store = store
        self.hub = hub
        self.election = election
        self.background = Background(clock)
        self.timers = Timers(clock, self.background.fail)
        self.core = Transitions(Admission(config.parallelism), Shell())
        self.commits = Commits(self.core, clock, self.background, store, hub, election)


class Part:
    """A leader calls `restore` on all its parts, loads its DAGs, and then calls `start`."""

    def __init__(self, context: Context) -> None:
        self.config = context.config
        self.clock = context.clock
        self.now = context.clock.now
        self.timers = context.timers
        self.background = context.background
        self.store = context.store
        self.election = context.election
        self.commits = context.commits
        self.transitions = context.commits.transitions
        self.core = context.core
        """The rules, for code that the commit loop calls. All other code gets them from `transitions()`."""
        self.admission = context.core.admission

    async def restore(self) -> None:
        """Read what it has stored."""

    def start(self) -> None:
        """Begin its own work."""

    async def drain(self) -> None:
        """Finish in good order, while commits still go on. All parts do so at the same time."""

    async def aclose(self) -> None:
        """Free what it holds, even if the leader never started."""

    def unpin(self, run: LiveRun) -> None:
        if run.unpin():
            self.transitions().touch(run)
