"""The audit trail: a row for each change that a named actor makes, in the commit of that change, or is refused.

Calls with no actor are not recorded, since a program's own triggers and signals would each cost another row.
"""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.commands import command
from aioflow.model.support.access import Actor
from aioflow.secrets.masking import mask
from aioflow.store.database import storable
from aioflow.store.queries.access import AuditRow
from aioflow.store.records import moment
from aioflow.store.schema import AUDIT

# Only these arguments are recorded. Any other, such as a conf, a payload or a value, could hold a secret.
_RECORDED = frozenset(
    {"name", "key", "conn_id", "role", "task_id", "task_ids", "map_index", "state", "reason", "options"}
    | {"upstream", "downstream", "only_failed", "steps", "only_unfinished", "stop_teardowns"}
    | {"partition_key", "reprocess", "backfill_id", "older_than", "key_id", "attempt"}
)
_TIMES = frozenset({"logical_date", "run_after", "start", "end", "since"})
# Steps of a larger change, which has a row of its own.
_STEPS = frozenset({"delete_runs"})
_LONGEST_TEXT, _LONGEST_LIST = 250, 20


class AuditTrail(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last_id = 0

    async def restore(self) -> None:
        self._last_id = await self.store.access.last_audit_id()

    def record(self, actor: Actor, name: str, arguments: Mapping[str, Any], reply: Any) -> None:
        if name in _STEPS or arguments.get("dry_run"):
            return
        action = ("pause" if arguments["paused"] else "unpause") if name == "set_paused" else name
        dag_id = _bounded(arguments.get("dag_id") or "")
        run_id = _bounded(reply[1] if name == "trigger" else arguments.get("run_id") or "")
        details = {key: _shown(value) for key, value in _details(name, arguments, reply)}
        who = _shown(actor.name)
        words = storable(" ".join(map(str, (who, action, dag_id, run_id, *details.values()))).lower())
        self._last_id += 1
        about = action, dag_id, run_id, json.dumps(details), words
        self.commits.put(AUDIT, AuditRow(self._last_id, self.now(), who, str(actor.role), actor.via, *about))
        self.commits.if_refused(partial(self.commits.drop, AUDIT, self._last_id))

    @command("refused")
    def announce_refusal(self, attempt: str) -> None:
        """Records a change that was refused for its sender's role before it became a command."""

    @command("prune")
    def announce_pruning(self, older_than: str) -> None:
        """Pruning takes many commits, most of them not the leader's. This one authorises and records it."""


def _details(name: str, arguments: Mapping[str, Any], reply: Any) -> Iterator[tuple[str, Any]]:
    for key, value in arguments.items():
        if value is None or value is False or (key, value) == ("map_index", -1):
            continue
        if key in _TIMES and isinstance(value, int | float):
            yield key, moment(value).isoformat()
        elif key in _RECORDED:
            yield key, value
    match name:
        case "trigger_many":
            yield "run_ids", [run_id for _, run_id in reply]
        case "backfill":
            yield "backfill_id", reply[0]
        case "update_schedule":
            yield from arguments["changes"].items()
        case "adopt_runs":
            yield "runs", reply
        case "set_variables":
            yield "keys", [key for key, *_ in arguments["entries"]]
        case "set_connections":
            yield "conn_ids", list(arguments["entries"])
        case "set_pools":
            yield "pools", [f"{pool}={slots}" for pool, slots, *_ in arguments["entries"]]
        case "update_assets":
            yield "assets", [update["name"] for update in arguments["updates"]]


def _shown(value: Any) -> Any:
    if isinstance(value, list | tuple):
        more = len(value) - _LONGEST_LIST
        return [*map(_shown, value[:_LONGEST_LIST]), *([f"and {more:,} more"] if more > 0 else ())]
    # Masked first, since half of a secret would not be recognised.
    return value if isinstance(value, int | float) else _bounded(mask(str(value)))


def _bounded(text: object) -> str:
    return storable(str(text)[:_LONGEST_TEXT])
