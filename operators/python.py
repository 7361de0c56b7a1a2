"""Operators that call a Python function."""

from collections.abc import Mapping
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Unpack

from aioflow.model.calling import CallsPython
from aioflow.model.host import is_async
from aioflow.model.options import CallOptions
from aioflow.model.runtime.context import instance_of
from aioflow.model.runtime.invoke import awaitable, invoke, then
from aioflow.operators.branch import BranchMixIn, SkipMixin


class PythonOperator(CallsPython):
    """Calls `python_callable`: an `async def` on the loop, a `def` in a thread or a worker process."""

    ui_color = "#ffefeb"
    show_return_value_in_logs = False

    def __init__(self, *, show_return_value_in_logs: bool = False, **kwargs: Unpack[CallOptions]) -> None:
        super().__init__(**kwargs)
        if show_return_value_in_logs:
            self.show_return_value_in_logs = True

    @classmethod
    def instances_run_async(cls, arguments: Mapping[str, Any]) -> bool:
        if iscoroutinefunction(cls.execute):
            return True
        return is_async(cls.execute) and is_async(arguments.get("python_callable"))

    @awaitable
    def execute(self, context: Any) -> Any:
        if type(self).execute_callable is PythonOperator.execute_callable:
            result = self.call_python(context)
        else:
            self.op_kwargs = self.determine_kwargs(context)
            result = invoke(self.execute_callable)
        return then(result, self._show) if self.show_return_value_in_logs else result

    def execute_callable(self) -> Any:
        """A subclass may override this to wrap the call. `op_kwargs` then holds the injected arguments too."""
        return invoke(partial(self.python_callable, *self.op_args, **self.op_kwargs))

    def _show(self, result: Any) -> Any:
        self.log.info("Returned: %s", result)
        return result


class BranchPythonOperator(PythonOperator, BranchMixIn):
    """The function returns the ids of the children to follow. The others are skipped.

    An id is the full id of a task or a group, and None follows none. A child that lies below a chosen task is spared.
    """

    @awaitable
    def execute(self, context: Any) -> Any:
        return then(super().execute(context), partial(self.do_branch, context))


class ShortCircuitOperator(PythonOperator, SkipMixin):
    """Skips what follows if the function's result is false. Teardowns are spared.

    With `ignore_downstream_trigger_rules=False` it skips only its children.
    """

    def __init__(self, *, ignore_downstream_trigger_rules: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_downstream_trigger_rules = ignore_downstream_trigger_rules

    @awaitable
    def execute(self, context: Any) -> Any:
        return then(super().execute(context), partial(self._decide, instance_of(context, self)))

    def _decide(self, ti: Any, condition: Any) -> Any:
        if condition:
            return condition
        below = self.get_flat_relatives() if self.ignore_downstream_trigger_rules else self.downstream_list
        skipped = [task for task in below if not task.is_teardown]
        self.skip(ti, skipped)
        return self._result_to_store(ti, condition, skipped)
