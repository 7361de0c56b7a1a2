"""`await request_input(...)` as a durable call: a step that only asks, and whose result is the answer."""

import dis
from collections.abc import Coroutine
from types import FrameType
from typing import TYPE_CHECKING, Any

from aioflow.model.durable.bindings import Binding
from aioflow.model.durable.calls import STEP, journal_of
from aioflow.model.durable.digests import digest_of
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.human_input import REQUEST_STEP, InputNeeded, raise_for_error
from aioflow.model.runtime.input_forms import InputResponse
from aioflow.model.runtime.invoke import awaitable
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.model.dag import DAG

_GET_AWAITABLE, _CACHE = dis.opmap["GET_AWAITABLE"], dis.opmap["CACHE"]


class _Request(BaseOperator):
    """Its `op_args` are the question, the timeout and the notifiers."""

    op_args: Any
    is_local = False

    @staticmethod
    def binding(operator: BaseOperator) -> Binding:
        return Binding("", [], {})

    @classmethod
    def as_step(cls, dag: "DAG") -> "_Request":
        """The DAG's `default_args` are for work, so it takes none of them."""
        operator = cls(task_id=REQUEST_STEP)
        operator._dag = dag
        return operator

    @awaitable
    def execute(self, context: Any) -> Any:
        question, timeout, notifiers = self.op_args
        raise InputNeeded(question, timeout, notifiers, "execute_complete", repeatable=True)

    @awaitable
    def execute_complete(self, context: Any, event: dict[str, Any]) -> Any:
        raise_for_error(event)
        # The code may have changed since the request was made, and a timeout's defaults have not been judged yet.
        self.op_args[0].choices(event["chosen_options"])
        self.op_args[0].values(event["params_input"])
        return event


def is_durable(ti: TaskInstance, caller: FrameType, key: str) -> bool:
    """Code that does not await the call must be stopped in it, or it would go on with no answer."""
    code = caller.f_code.co_code
    following = next((opcode for opcode in code[caller.f_lasti + 2 :: 2] if opcode != _CACHE), None)
    has_journal = ti.task.dag.dialect.has_steps and hasattr(ti.handle, "open_journal") and ti.host.on_own_loop()
    # A request that an earlier release made belongs to the task itself.
    return following == _GET_AWAITABLE and has_journal and (ti.replay is None or key not in ti.replay.keys)


def ask(ti: TaskInstance, needed: InputNeeded) -> Coroutine[Any, Any, InputResponse]:
    journal = journal_of(ti, ask)
    node = journal.node_for(_Request)((needed.question, needed.timeout, needed.notifiers), {})

    async def answered() -> InputResponse:
        answer: InputResponse = await journal.call(STEP, REQUEST_STEP, digest_of(needed.question.key), node)
        ti.note_untrusted(codec.encode(answer))
        return answer

    return answered()
