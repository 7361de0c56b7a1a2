"""Values that a task keeps between its tries, and that an asset keeps between runs. Each write is on disk at once."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from aioflow.exceptions import InvalidRequest
from aioflow.model.assets.asset import Asset, AssetRef
from aioflow.model.host import dual
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance

NEVER_EXPIRE = timedelta.max


class StateStore:
    """Each method is awaited in async code and blocks anywhere else. `aget` and the like are for async code.

    A value is anything that an XCom can hold, and is on disk when `set` returns. `task_state_store` belongs to one task
    instance over all its tries, also after a clear, until its run is pruned. An asset's values stay until they are
    deleted. `set(..., retention=)` ends one sooner.
    """

    def __init__(self, ti: "TaskInstance") -> None:
        # Not `ti` itself, which holds this in its context.
        self._host = ti.host
        self._instance = type(ti), ti.task, ti.run, ti.map_index, ti.keyed_by_item, ti.generation
        self._owner: dict[str, Any] | None = None

    async def aget(self, key: str, default: Any = None) -> Any:
        text = await self._host.request("get_state", key=key, **self._whose())
        return default if text is None else codec.decode(text)

    async def aset(self, key: str, value: Any, *, retention: timedelta | None = None) -> None:
        seconds = None if retention is None else retention.total_seconds()
        text = codec.encode(value, limit=codec.MAX_BYTES)
        await self._host.request("set_state", key=key, value=text, retention=seconds, **self._whose())

    async def adelete(self, key: str) -> None:
        await self._host.request("delete_state", key=key, **self._whose())

    async def aclear(self) -> None:
        await self._host.request("clear_state", **self._whose())

    get, set, delete, clear = dual(aget), dual(aset), dual(adelete), dual(aclear)

    def _whose(self) -> dict[str, Any]:
        if self._owner is None:
            # Only now, since every function with `**context` gets a store, and this may have to ask the engine.
            kind, task, run, index, keyed_by_item, generation = self._instance
            ti = kind(task, run, self._host, index, 0, 0)
            ti.keyed_by_item, ti.generation = keyed_by_item, generation
            self._owner = {"dag_id": run.dag_id, "run_id": run.run_id, "owner": " ".join(map(str, ti.identity))}
        return self._owner


class AssetStateStore(StateStore):
    """Index it by an inlet or outlet of the task. With only one of those, it can be used as it is."""

    def __init__(self, host: Any, assets: list[Asset]) -> None:
        self._host = host
        self._assets = assets

    @classmethod
    def of(cls, ti: "TaskInstance") -> "AssetStateStore":
        declared = (*ti.task.inlets, *ti.task.outlets)
        return cls(ti.host, list(dict.fromkeys(each for each in declared if isinstance(each, Asset))))

    def __getitem__(self, asset: AssetRef) -> "AssetStateStore":
        for declared in self._assets:
            if getattr(asset, "key", None) in declared.keys:
                return AssetStateStore(self._host, [declared])
        raise KeyError(f"{asset!r} is not an inlet or outlet of this task. Add it to the task's inlets.")

    def _whose(self) -> dict[str, Any]:
        if len(self._assets) != 1:
            raise InvalidRequest(
                f"This task has {len(self._assets)} assets among its inlets and outlets. "
                "Declare the asset there, and choose it with asset_state_store[asset]."
            )
        return {"owner": self._assets[0].key}
