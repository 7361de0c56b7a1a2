"""Task loops: a group whose tasks run again for as long as its gate says so."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from aioflow.exceptions import AirflowFailException, DagDefinitionError, LoopMaxIterationsExceeded
from aioflow.model.calling import CallsPython
from aioflow.model.graph.edges import add_edge
from aioflow.model.graph.task_group import TaskGroup
from aioflow.model.host import is_async
from aioflow.model.runtime.invoke import awaitable, then
from aioflow.model.runtime.iteration import LoopContext, seen_in_iteration
from aioflow.model.runtime.task_instance import TaskInstance

if TYPE_CHECKING:
    from aioflow.model.operator import BaseOperator

# A run holds every iteration in memory, so a loop may grow as large as a DAG may be and no larger.
MAX_LOOP_TASKS = 250_000
MAX_REASON_BYTES = 512
REASON_KEY = "_airflow_loop_decision_reason"
_NAMELESS_GATE = "__loop_gate"


@dataclass(frozen=True)
class LoopDecision:
    """An answer of `until` that comes with a reason, which is kept in the gate's log and XComs.

    The reason has up to 512 bytes, and its XCom is `_airflow_loop_decision_reason`.
    """

    stop: bool
    reason: str | None = None


Until: TypeAlias = Callable[..., bool | LoopDecision | Awaitable[bool | LoopDecision]]


class LoopTaskGroup(TaskGroup):
    gate_task_id = ""
    terminal_task_id = ""
    """The body's last task, whose result is the iteration's."""

    def __init__(self, group_id: str, *, max_iterations: int, until: Until | None, **settings: Any) -> None:
        if type(max_iterations) is bool or not isinstance(max_iterations, int) or max_iterations < 1:
            raise DagDefinitionError(
                f"Loop {group_id!r}: max_iterations must be a whole number from 1 up, not {max_iterations!r}."
            )
        if until is not None and (not callable(until) or hasattr(until, "expand_kwargs")):
            raise DagDefinitionError(
                f"Loop {group_id!r}: until must be a plain function that says whether to stop, not {until!r}."
            )
        super().__init__(group_id, **settings)
        if self.loop_group is not None:
            raise DagDefinitionError(
                f"Loop {self.group_id!r} cannot be inside another loop. Put the inner loop in one task, or in a DAG "
                "that a task triggers."
            )
        if self.expansion is not None:
            raise DagDefinitionError(
                f"Loop {self.group_id!r} cannot be inside a mapped group. Map tasks inside the loop instead."
            )
        self.loop_group = self
        self.max_iterations = max_iterations
        self.until = until
        self._size = 0

    def close(self) -> None:
        """Add the gate, once the body is declared."""
        ends = self.leaves
        if len(ends) != 1:
            found = ", ".join(repr(task.task_id) for task in ends[:5]) or "none"
            raise DagDefinitionError(
                f"Loop {self.group_id!r} must end in exactly one task, whose result is the iteration's, but it has "
                f"{found}. Add a task that follows all the others."
            )
        name = getattr(self.until, "__name__", "")
        gate = LoopGateOperator(
            task_id=self.free_name(name if name.isidentifier() and name.isascii() else _NAMELESS_GATE),
            task_group=self,
            python_callable=self.until or _is_last,
        )
        if inspect.isroutine(self.until) and self.until.__doc__:
            gate.doc_md = inspect.cleandoc(self.until.__doc__)
        add_edge(ends[0], gate)
        self.terminal_task_id, self.gate_task_id = ends[0].task_id, gate.task_id
        self.settle()

    def settle(self) -> None:
        """Check the loop, and make what follows any of its tasks wait for the gate."""
        members, tasks = list(self), self.dag.task_dict
        self._size = len(members)
        if self.until is None and not self.has_room_for(self.max_iterations):
            raise DagDefinitionError(self.too_long(self.max_iterations))
        for task in members:
            if task.subdag is not None:
                raise DagDefinitionError(f"Task {task.task_id!r}: a SubDAG cannot be in a loop. Use a task group.")
            for child in [tasks[name] for name in task.downstream_task_ids if tasks[name].loop_group is not self]:
                if child.expansion is not None and not self._are_outside(child.expansion.sources):
                    raise DagDefinitionError(
                        f"Task {child.task_id!r} cannot expand over a task of the loop {self.group_id!r}, which has a "
                        "result for each iteration. Expand over a task that follows the loop and picks from those."
                    )
                task.downstream_task_ids.remove(child.task_id)
                child.upstream_task_ids.remove(task.task_id)
                add_edge(task, child)

    def exit_for(self, start: "BaseOperator", end: "BaseOperator") -> "BaseOperator":
        """Where an edge out of one of the loop's tasks really starts."""
        return start if end.loop_group is self or not self.gate_task_id else self.dag.task_dict[self.gate_task_id]

    def enter(self, ti: TaskInstance) -> None:
        """Let an attempt of one of the loop's tasks see its iteration."""
        index = ti.task.loop_iteration
        ti.loop = LoopContext(ti.run, self, index)
        ti.context_values = {**(ti.context_values or {}), "loop": ti.loop}
        ti.run = seen_in_iteration(ti.run, self, index)

    def has_room_for(self, iterations: int) -> bool:
        return iterations * self._size <= MAX_LOOP_TASKS

    def too_long(self, iterations: int) -> str:
        return (
            f"{iterations:,} iterations of loop {self.group_id!r} are {iterations * self._size:,} tasks, gates "
            f"included, and the limit is {MAX_LOOP_TASKS:,}. Do more in each iteration, or go on in another run."
        )

    def _are_outside(self, task_ids: tuple[str, ...]) -> bool:
        return all(self.dag.task_dict[task_id].loop_group is not self for task_id in task_ids)


class LoopGateOperator(CallsPython):
    """Ends each iteration. The engine adds the next one if the gate succeeds with `Effects.again` set."""

    loop_group: LoopTaskGroup

    @classmethod
    def instances_run_async(cls, arguments: Mapping[str, Any]) -> bool:
        return is_async(arguments.get("python_callable"))

    @awaitable
    def execute(self, context: Any) -> Any:
        return then(self.call_python(context), partial(self._decide, context["ti"]))

    def _decide(self, ti: TaskInstance, answer: object) -> None:
        loop, index = self.loop_group, self.loop_iteration
        decision = ti.loop_decision = _as_decision(answer)
        because = f": {decision.reason}" if decision.reason else "."
        if decision.reason:
            ti.xcom_push(REASON_KEY, decision.reason)
        if not decision.stop:
            if index >= loop.max_iterations:
                raise LoopMaxIterationsExceeded(
                    f"Loop {loop.group_id!r} is not done at its max_iterations of {loop.max_iterations}{because}"
                )
            if not loop.has_room_for(index + 1):
                raise LoopMaxIterationsExceeded(loop.too_long(index + 1))
            ti.add_effects(again=True)
        if decision.reason:
            ti.log.info("The loop %s after iteration %d%s", "stops" if decision.stop else "goes on", index, because)


async def _is_last(loop: LoopContext) -> bool:
    return loop.index >= loop.max_iterations


def _as_decision(answer: object) -> LoopDecision:
    decision = answer if isinstance(answer, LoopDecision) else LoopDecision(answer)  # type: ignore[arg-type]
    stop, reason = decision.stop, decision.reason
    if type(stop) is not bool:
        raise AirflowFailException(
            f"until must return True, False or a LoopDecision of one, but it gave {type(stop).__name__}. "
            "Wrap the condition in bool()."
        )
    if reason is not None and not (
        isinstance(reason, str) and len(reason.encode(errors="replace")) <= MAX_REASON_BYTES
    ):
        raise AirflowFailException(
            f"The reason of a LoopDecision must be text of at most {MAX_REASON_BYTES} bytes. Log the rest."
        )
    return LoopDecision(stop, reason or None)
