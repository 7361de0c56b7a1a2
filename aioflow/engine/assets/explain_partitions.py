"""What the partitions of a DAG still wait for."""

from aioflow.core.partitions import PartitionRules, Verdict
from aioflow.engine.runs.catalog import LiveDag
from aioflow.exceptions import InvalidRequest
from aioflow.model.assets.partition_timetables import PartitionedAssetTimetable
from aioflow.store.queries.partitions import PartitionQueries

PARTITIONS_NAMED = 3
KEYS_NAMED = 24


async def explain_partitions(queries: PartitionQueries, live: LiveDag, key: str | None, unmapped: int) -> str:
    """Of one partition or, with None, of those that were updated last."""
    dag_id, timetable = live.dag_id, live.dag and live.dag.timetable
    if not isinstance(timetable, PartitionedAssetTimetable):
        raise InvalidRequest(f"DAG {dag_id!r} is not scheduled on partitions of assets. Leave the partition key out.")
    rules = PartitionRules(timetable)
    if key is not None:
        parts = (await queries.parts(dag_id, [key]))[key]
        state = _waits(rules.judge(key, parts))
        since = "" if parts else "has had no update since its last run, if any, and "
        sentence = f"Partition {key!r} of DAG {dag_id!r} {since}{state}"
    elif keys := (await queries.latest_keys(dag_id))[:PARTITIONS_NAMED]:
        found = await queries.parts(dag_id, keys)
        count = await queries.count_incomplete(dag_id)
        each = "; ".join(f"{name!r} {_waits(rules.judge(name, parts))}" for name, parts in found.items())
        latest = ", of which the latest" * (count > len(keys))
        sentence = f"DAG {dag_id!r} has {count:,} incomplete partition{'s' * (count != 1)}{latest}: {each}"
    else:
        sentence = f"DAG {dag_id!r} runs next when a partition of {timetable.asset_condition} has been updated"
    if unmapped:
        sentence += f"; it has yet to look at {unmapped:,} update{'s' * (unmapped != 1)}"
    if live.runs.queued:
        sentence += f"; it has {live.runs.queued:,} queued behind {live.runs.active:,} running"
    return f"{sentence}."


def _waits(verdict: Verdict) -> str:
    if verdict.complete:
        return "is complete, and its run is about to be made"
    if verdict.fault:
        return f"cannot be completed: {verdict.fault.rstrip('.')}"
    return "waits for " + " and ".join(f"{ref}{_keys(missing)}" for ref, missing in verdict.lacking.items())


def _keys(missing: frozenset[str]) -> str:
    named = ", ".join(sorted(map(str, missing))[:KEYS_NAMED])
    more = f" and {len(missing) - KEYS_NAMED:,} more" * (len(missing) > KEYS_NAMED)
    return f" (no update yet of {named}{more})" if missing else ""
