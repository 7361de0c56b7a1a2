"""`weight_rule` as code: a priority that is worked out each time a task is queued."""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance


class PriorityWeightStrategy:
    """Subclass this, and give an instance or its dotted path as `weight_rule`. It cannot read the store."""

    def get_weight(self, ti: "TaskInstance") -> int:
        """Called on the engine's loop, so it must be quick. `ti.try_number` counts the tries made so far."""
        raise NotImplementedError(f"{type(self).__name__} must define get_weight(self, ti).")


def weight_of(strategy: PriorityWeightStrategy, ti: "TaskInstance") -> int:
    """A strategy that fails leaves the task its `priority_weight`."""
    try:
        return int(strategy.get_weight(ti))
    except (Exception, SystemExit) as error:
        name = type(strategy).__name__
        logging.getLogger("aioflow").warning("%s gave no weight for %s.%s: %r", name, ti.dag_id, ti.task_id, error)
        return ti.task.priority_weight
