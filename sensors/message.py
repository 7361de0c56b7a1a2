"""Waiting for `run.post` in a graph."""

import json
from collections.abc import Sequence
from typing import Any, Unpack

from aioflow.exceptions import AirflowFailException
from aioflow.model.host import overridable
from aioflow.model.options import SensorOptions
from aioflow.model.runtime.checks import NotYet
from aioflow.model.runtime.messages import checked_names, describe
from aioflow.model.runtime.waits import MESSAGE, Wait
from aioflow.model.sensor import BaseSensor, PokeReturnValue
from aioflow.model.values import codec
from aioflow.model.xcom_arg import XComArg

_NOT_POSTED = NotYet("not posted")


class MessageSensor(BaseSensor):
    """Takes the run's oldest unread message that has one of `names`, and returns `{"name": ..., "payload": ...}`.

    No other task gets that message. If the sensor fails after taking it, a retry or a clearing gets the same one. A
    sensor that had succeeded waits for a new one when it is cleared. It holds no slot, so it has no `poke` mode.
    """

    template_fields = ("names",)
    xcom_from_outside = True
    valid_modes = ("reschedule",)
    mode = "reschedule"

    def __init__(self, *, names: str | Sequence[str] | XComArg[Any], **kwargs: Unpack[SensorOptions]) -> None:
        super().__init__(**kwargs)
        if not isinstance(names, str | list | tuple | XComArg) or (not isinstance(names, XComArg) and not names):
            raise self.refusal(f"has names={names!r:.80}. Give a name or a list of them, as in ['paid', 'cancelled'].")
        self.names: Any = names

    @overridable
    async def poke(self, context: Any) -> Any:
        ti = context["ti"]
        if ti.task is not self:
            raise AirflowFailException("A MessageSensor must be a task of its own. In a task, use `await receive()`.")
        taken = None if ti.wait is None else ti.wait.answer
        if taken is None:
            instance = {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": self.stored_id, "map_index": ti.map_index}
            taken = await ti.host.request("take_message", **instance, try_number=ti.try_number, names=self._names())
        if taken is None:
            return _NOT_POSTED
        name, payload = taken
        return PokeReturnValue(True, {"name": name, "payload": codec.decode(payload)})

    def plan_wait(self, wait: Wait, context: Any) -> None:
        names = self._names()
        wait.kind, wait.due, wait.what, wait.data = MESSAGE, None, describe(names), json.dumps(names)

    def _names(self) -> list[str]:
        return checked_names(self.names if isinstance(self.names, list | tuple) else [self.names])
