"""A task that does nothing, to join or to mark a place in the graph."""

from typing import Any

from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.invoke import awaitable, invoke


class EmptyOperator(BaseOperator):
    """Does nothing. Use it to join branches, or to mark a place in the graph."""

    ui_color = "#e8f7e4"

    @property
    def is_noop(self) -> bool:
        has_effect = self.has_hooks or self.on_success_callback or self.outlets or self.feeds_mapping
        return type(self).execute is EmptyOperator.execute and not has_effect

    @awaitable
    def execute(self, context: Any) -> Any:
        return invoke(None)
