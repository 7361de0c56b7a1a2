"""Takes each command to the part that declares it. This is the one place that authorises and audits commands."""

from collections.abc import Callable
from types import CoroutineType, FunctionType, MethodType
from typing import Any

from aioflow.engine.runs.audit import AuditTrail
from aioflow.engine.runs.commits import Receipt
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.commands import DECLARED
from aioflow.exceptions import InvalidRequest, NotAllowed
from aioflow.model.support.access import Actor, authorise


class Dispatcher(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._committing: set[str] = set()
        self.audit_trail = AuditTrail(context)

    def register(self, part: object) -> None:
        for member in vars(type(part)).values():
            if isinstance(member, FunctionType) and (declared := DECLARED.get(member)):
                self._handlers[declared.name] = MethodType(member, part)
                if declared.commits:
                    self._committing.add(declared.name)

    async def submit(self, name: str, arguments: dict[str, Any], actor: Actor | None = None) -> Any:
        """Run a command, and answer once what it changed is on disk."""
        if name not in self._committing:
            return await self.handle(name, arguments)
        with Receipt(self.commits) as receipt:
            result = await self.handle(name, arguments, actor)
        await self.commits.committed()
        if receipt.refusal is not None:
            raise receipt.refusal
        return result

    async def handle(self, name: str, arguments: dict[str, Any], actor: Actor | None = None) -> Any:
        handler = self._handlers.get(name)
        if handler is None:
            raise InvalidRequest(f"The leader has no command {name!r}. It may be running an older aioflow.")
        if actor is not None and name in self._committing:
            try:
                authorise(actor, name)
            except NotAllowed:
                subject = {key: arguments.get(key) for key in ("dag_id", "run_id")}
                self.audit_trail.record(actor, "refused", {"attempt": name, **subject}, None)
                await self.commits.committed()
                raise
            result = await self.handle(name, arguments)
            # Nothing has been awaited since the handler's changes, so this joins their commit.
            self.audit_trail.record(actor, name, arguments, result)
            return result
        result = handler(**arguments)
        if type(result) is CoroutineType:
            with self.clock.busy():
                return await result
        return result
