"""Setting and deleting variables and connections."""

import os
from collections.abc import Callable
from typing import Any

from aioflow.engine.runs.names import check_name, check_unchanged
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.commands import command
from aioflow.model.settings.connection import Connection
from aioflow.model.settings.variable import register_variable
from aioflow.store.database import storable
from aioflow.store.queries.settings import SET_VARIABLE
from aioflow.store.schema import CONNECTIONS, META, VARIABLES
from aioflow.store.stored_secrets import StoredSecrets


class VariableCommands(Part):
    def __init__(self, context: Context, secrets: StoredSecrets) -> None:
        super().__init__(context)
        self._secrets = secrets

    async def restore(self) -> None:
        await self._secrets.load(self.store)

    @command("set_variables")
    def set_variables(self, entries: list[list[Any]], replacing: dict[str, str] | None = None) -> None:
        """Key, value and description (None keeps the old one) of each. One bad entry changes nothing."""
        check_unchanged("variable", replacing, self._secrets.variables.get)
        for key, value, _ in entries:
            check_name("variable's key", key)
            register_variable(key, value)
        statements = [self.store.settings.set_variable(*entry) for entry in entries]
        self._tell_followers()
        for (key, value, _), statement in zip(entries, statements, strict=True):
            self.commits.execute(statement, _undo(self._secrets.variables, key, value))
            self._secrets.variables[key] = value

    @command("set_variable")
    def set_variable(self, key: str, value: str, description: str | None = None) -> None:
        self.set_variables([[key, value, description]])

    @command("delete_variable")
    async def delete_variable(self, key: str) -> bool:
        # Rows are written before statements, so a set that is still on its way must land first.
        while any(name == key for name, *_ in self.commits.batch.statements.get(SET_VARIABLE, ())):
            await self.commits.committed()
        self.commits.drop(VARIABLES, storable(key))
        self._tell_followers()
        return self._secrets.variables.pop(key, None) is not None

    @command("set_connections")
    def set_connections(self, entries: dict[str, str], replacing: dict[str, str] | None = None) -> None:
        """One bad entry changes nothing."""
        stored = self._secrets.connections
        check_unchanged(
            "connection", replacing, lambda name: name in stored and Connection.parse(name, stored[name]).to_json()
        )
        checked = {}
        for conn_id, given in entries.items():
            connection = Connection.parse(conn_id, given)
            check_name("connection's id", conn_id)
            connection.register_secrets()
            checked[conn_id] = connection.to_json()
        for conn_id, text in checked.items():
            self.commits.put(CONNECTIONS, (conn_id, text), _undo(self._secrets.connections, conn_id, text))
            self._secrets.connections[conn_id] = text
        self._tell_followers()

    @command("delete_connection")
    def delete_connection(self, conn_id: str) -> bool:
        self.commits.drop(CONNECTIONS, storable(conn_id))
        self._tell_followers()
        return self._secrets.connections.pop(conn_id, None) is not None

    def _tell_followers(self) -> None:
        """They then read the secrets again, for their own tasks and so as to mask them too."""
        self.commits.put(META, ("secrets", os.urandom(8).hex()))


def _undo(held: dict[str, str], key: str, value: str) -> Callable[[], None]:
    """For a value that is about to be set in memory: takes it back, unless it has been set again since."""
    before = held.get(key)

    def undo() -> None:
        if held.get(key) is value:
            del held[key]
            if before is not None:
                held[key] = before

    return undo
