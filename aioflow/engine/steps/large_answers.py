"""A large result is decoded in a thread before its caller is answered, so the order of answers is not disturbed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aioflow.core.records import Step
from aioflow.engine.support.background import Background
from aioflow.model.host import running
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.waits import RECEIVE
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.values import codec
from aioflow.model.values.value_size import PIECE


def large_result(step: Step) -> str:
    """Its text, or nothing if it has no large one."""
    text = step.xcom.get(RETURN_VALUE, "") if step.xcom else ""
    return text if len(text) > PIECE and step.kind != RECEIVE else ""


class LargeAnswers:
    """Those of one attempt, one at a time."""

    def __init__(self, ti: TaskInstance, background: Background) -> None:
        self._ti = ti
        self._background = background
        self.busy = False
        self._tried: Step | None = None
        self._decoded: dict[Step, tuple[str, Any]] = {}

    def prepare(self, step: Step, then: Callable[[], None]) -> bool:
        """True if it is ready. Otherwise `then` is called once it may be."""
        if not self.busy and step is not self._tried:
            self.busy, self._tried = True, step
            self._background.spawn(self._decode(step, large_result(step), then))
        return not self.busy

    def take(self, step: Step, text: str) -> Any:
        source, value = self._decoded.pop(step, (None, None))
        return value if source is text else codec.decode_with_classes(text)

    async def _decode(self, step: Step, text: str, then: Callable[[], None]) -> None:
        running.set(self._ti)
        # It fails again in `take`, where the caller hears of it.
        with suppress(Exception):
            self._decoded[step] = text, await asyncio.to_thread(codec.decode_with_classes, text)
        running.set(None)
        self.busy = False
        then()
