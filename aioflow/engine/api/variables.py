"""The engine's methods for variables, connections and pools."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from aioflow.core.admission import DEFAULT_POOL
from aioflow.engine.api.base import EngineBase
from aioflow.engine.execution.pools import Pools
from aioflow.engine.execution.variables import VariableCommands
from aioflow.model.settings.connection import Connection
from aioflow.model.settings.variable import register_variable


@dataclass(frozen=True, slots=True)
class VariableInfo:
    """A stored variable."""

    key: str
    value: str
    description: str | None = None


@dataclass(frozen=True, slots=True)
class PoolInfo:
    """A pool, with the slots that are in use and the tasks that wait for one."""

    name: str
    slots: int
    """-1 for no limit."""
    description: str = ""
    used: int = 0
    waiting: int = 0


class VariableMethods(EngineBase):
    """What these give is not masked. Each `set_` of several stores all or none."""

    async def variables(self) -> list[VariableInfo]:
        """The stored variables, not masked."""
        found = [VariableInfo(*row) for row in await self._store.settings.variables(urgent=False)]
        for variable in found:
            register_variable(variable.key, variable.value)
        return found

    async def set_variable(self, key: str, value: str, description: str | None = None) -> None:
        """Store a variable, encrypted."""
        await self.set_variables([VariableInfo(key, value, description)])

    async def set_variables(self, variables: Iterable[VariableInfo]) -> None:
        """Store all of these, or none."""
        await self._submit(
            VariableCommands.set_variables, entries=[[v.key, str(v.value), v.description] for v in variables]
        )

    async def delete_variable(self, key: str) -> bool:
        """Whether it existed."""
        return await self._submit(VariableCommands.delete_variable, key=key)

    async def connections(self) -> list[Connection]:
        """The stored connections, not masked."""
        rows = await self._store.settings.connections(urgent=False)
        found = [Connection.parse(row.conn_id, row.value) for row in rows]
        for connection in found:
            connection.register_secrets()
        return found

    async def set_connection(self, conn_id: str, connection: Connection | str) -> None:
        """Takes a `Connection`, a URI or JSON."""
        await self.set_connections({conn_id: connection})

    async def set_connections(self, connections: Mapping[str, Connection | str]) -> None:
        """Store all of these, or none."""
        parsed = {
            conn_id: Connection.parse(conn_id, given) if isinstance(given, str) else given
            for conn_id, given in connections.items()
        }
        for connection in parsed.values():
            connection.register_secrets()
        await self._submit(
            VariableCommands.set_connections, entries={name: found.to_json() for name, found in parsed.items()}
        )

    async def delete_connection(self, conn_id: str) -> bool:
        """Whether it existed."""
        return await self._submit(VariableCommands.delete_connection, conn_id=conn_id)

    async def pools(self) -> list[PoolInfo]:
        """The pools, and how full each is."""
        rows = await self._store.settings.pools(urgent=False)
        defined = {DEFAULT_POOL: (-1, "")} | {name: (slots, about) for name, slots, about in rows}
        use = await self._submit(Pools.pool_use)
        return [PoolInfo(name, slots, about, *use.get(name, ())) for name, (slots, about) in defined.items()]

    async def set_pool(self, name: str, slots: int, description: str = "") -> None:
        """Make or resize a pool. -1 slots is no limit. The tasks of an unknown pool wait until it exists."""
        await self.set_pools([PoolInfo(name, slots, description)])

    async def set_pools(self, pools: Iterable[PoolInfo]) -> None:
        """Store all of these, or none."""
        await self._submit(Pools.set_pools, entries=[[pool.name, pool.slots, pool.description] for pool in pools])

    async def delete_pool(self, name: str) -> bool:
        """Whether it existed."""
        return await self._submit(Pools.delete_pool, name=name)
