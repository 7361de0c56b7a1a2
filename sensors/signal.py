"""Waiting for `engine.send`: webhooks and approvals."""

from typing import Any, Unpack

from aioflow.exceptions import AirflowFailException
from aioflow.model.arguments import flag
from aioflow.model.host import overridable
from aioflow.model.options import SensorOptions
from aioflow.model.runtime.checks import NotYet
from aioflow.model.runtime.waits import Wait, signal_key
from aioflow.model.sensor import BaseSensor, PokeReturnValue
from aioflow.model.values import codec

_NOT_SENT = NotYet("not sent")


class SignalSensor(BaseSensor):
    """Waits for a signal, and returns its payload. One that came early counts too, but only once for this task.

    - If it is waiting when the signal is sent, it gets that payload, whatever is sent next.
    - If it comes to wait later, it gets the latest payload.
    - A send that this task had before its run was made, or its loop's iteration began, does not count again.
    - A send after its `timeout` does not count, even if a pause or an outage has kept it from timing out.
    - If it is cleared, it gets the send that it had.

    Each task counts for itself, with all its mapped instances, so two DAGs can both have one send.
    """

    template_fields = ("signal",)
    xcom_from_outside = True

    def __init__(
        self, *, signal: Any = None, name: Any = None, latch: bool = False, **kwargs: Unpack[SensorOptions]
    ) -> None:
        """`name`, as `engine.send` calls it, is another spelling of `signal`.

        With `latch`, a signal that this task has had in an earlier run or iteration counts again.
        """
        super().__init__(**kwargs)
        if (signal is None) == (name is None):
            raise self.refusal("needs the signal's name, once. Give signal='approved-{{ run_id }}', for example.")
        self.signal = name if signal is None else signal
        self.latch = flag("latch", latch)

    @overridable
    async def poke(self, context: Any) -> Any:
        ti = context["ti"]
        payload = None if ti.wait is None else ti.wait.answer
        if payload is None:
            instance = {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task.stored_id}
            payload = await ti.host.request(
                "signal",
                name=self._name(),
                latch=self.latch,
                map_index=ti.map_index,
                until=self._waits_until,
                **instance,
            )
        return _NOT_SENT if payload is None else PokeReturnValue(True, codec.decode(payload))

    def plan_wait(self, wait: Wait, context: Any) -> None:
        wait.kind, wait.due = "signal", None
        wait.what = wait.key = signal_key(self._name())

    def _name(self) -> str:
        if self.signal is None or self.signal == "":
            raise AirflowFailException("The signal's name is empty, so nothing could send it. Check its template.")
        name = str(self.signal)
        if len(name) > 250 or not name.isprintable():
            raise AirflowFailException(
                f"Nothing could send the signal {name!r:.80}. Give it a name of at most 250 printable characters."
            )
        return name
