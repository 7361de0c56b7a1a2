"""An instance that finished on one item does not count for another, which its cleared source may give it."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Mapping
from aioflow.core.records import LiveTask
from aioflow.core.trigger_rules import FAILED, SKIPPED, SUCCESS
from aioflow.core.verdicts import is_done

if TYPE_CHECKING:
    from aioflow.core.transitions import Transitions

ITEM_CHANGED = (
    "Its mapping's source was cleared and now gives this instance another item, which it has not processed. "
    "Clear it to run it on that item, or mark it."
)
_DONE = (SUCCESS, SKIPPED)
# Those that wait for a retry or another check will read their item afresh.
_HAS_READ_ITEM = (*_DONE, "running", "deferred", "awaiting_input")


def note_items(
    transitions: "Transitions", run: LiveRun, mappings: Iterable[Mapping], cleared: Collection[LiveTask]
) -> None:
    """Just before the sources of these mappings lose their results."""
    for mapping in mappings:
        for task in [task for mapped_task in run.mapped_tasks(mapping) for task in mapped_task.instances]:
            if task.state in _HAS_READ_ITEM and task not in cleared and not task.facts.item and (item := _item(task)):
                task.facts = task.facts._replace(item=item)
                transitions.save(task)


def fail_if_outdated(transitions: "Transitions", task: LiveTask) -> bool:
    """The caller sees to it that the run's counters follow."""
    if not task.facts.item or task.state not in _DONE or _item(task) in ("", task.facts.item):
        return False
    transitions.keep_try(task)
    task.facts = task.facts._replace(error=ITEM_CHANGED, outdated=True)
    transitions.record(task, FAILED, ITEM_CHANGED)
    return True


def _item(task: LiveTask) -> str:
    """Empty while the input is not settled, or has no item for it."""
    run, mapping = task.run, task.node.mapping
    if mapping is None or not all(is_done(run, source) for source in mapping.sources):
        return ""
    try:
        return str(mapping.expansion.source_fingerprint(run, task.index))
    except Exception:
        return ""
