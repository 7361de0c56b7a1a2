"""Finding the task that crashes the engine's process, so that the others do not pay for it.

A task that was running at a crash is a suspect. After each further crash only a quarter as many suspects run at once,
until the culprit is caught alone.
"""

import json
from collections.abc import Sequence

from aioflow.core.records import Changes
from aioflow.engine.execution.execution import Execution
from aioflow.engine.runs.part import Context, Part
from aioflow.store.schema import META

_NARROWING = 4


class Suspects(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.awake: dict[Execution, None] = {}
        self._room, self._changed = 1, False
        self.commits.before_commit.append(self._store)

    async def restore(self) -> None:
        count, sole, self._room = json.loads(await self.store.meta.get("suspects") or "[0, null, 1]")
        if count:
            self._room = max(1, count // _NARROWING)
        self._changed = bool(count)
        self.admission.resize(self.admission.suspects, self._room)
        self.core.sole_suspect = sole and tuple(sole)

    def enter(self, attempt: Execution) -> None:
        if attempt.task.facts.crashes and not attempt.quiet and not attempt.released:
            self.awake[attempt] = None
            self._changed = True
            self.commits.wake()

    def leave(self, attempt: Execution) -> None:
        if attempt in self.awake:
            del self.awake[attempt]
            self._changed = True

    def narrow(self, lost: Sequence[Execution]) -> None:
        """Another process has died with these attempts, which counts as a crash of the leader's does."""
        if awake := [attempt.task for attempt in lost if attempt in self.awake]:
            self._room, self._changed = max(1, len(awake) // _NARROWING), True
            self.admission.resize(self.admission.suspects, self._room)
        self.core.sole_suspect = (awake[0].run.key, awake[0].task_id, awake[0].index) if len(awake) == 1 else None

    def _store(self, changes: Changes) -> None:
        """In the commit that starts them, so that the next leader knows which were running."""
        if self._changed:
            self._changed = False
            first = next(iter(self.awake)).task if len(self.awake) == 1 else None
            sole = first and (first.run.key, first.task_id, first.index)
            self.commits.put(META, ("suspects", json.dumps([len(self.awake), sole, self._room])))
