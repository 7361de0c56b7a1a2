"""Declaring commands, and the envelope in which one travels between processes.

A wire name and its arguments' names are stored in the inbox, so a newer aioflow must still take them.
"""

import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from aioflow.exceptions import InvalidRequest
from aioflow.model.support.access import Actor, Role
from aioflow.model.values import codec

Handler = TypeVar("Handler", bound=Callable[..., Any])

VERSION = 1


class Declaration(NamedTuple):
    name: str
    commits: bool


DECLARED: dict[Callable[..., Any], Declaration] = {}


def command(name: str, *, commits: bool = True) -> Callable[[Handler], Handler]:
    """Mark a part's method as a handler.

    It may await reads, but makes all its changes after the last, so that they share one commit.
    Of those who have a role, only an admin may send it, unless `model/support/access.py` names a lower one.
    """

    def declare(handler: Handler) -> Handler:
        DECLARED[handler] = Declaration(name, commits)
        return handler

    return declare


def query(name: str) -> Callable[[Handler], Handler]:
    """A handler that changes nothing, so its reply need not wait for a commit."""
    return command(name, commits=False)


def this_process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


class Envelope(NamedTuple):
    name: str
    arguments: dict[str, Any]
    version: int = VERSION
    actor: str = ""
    """The process that sent it."""
    routing_key: str = ""
    """The DAG that it concerns, if only one."""
    user: Sequence[str] = ()
    """The fields of the `Actor` for whom it was sent, if there is one."""

    @classmethod
    def of(cls, name: str, arguments: dict[str, Any], actor: Actor | None = None) -> "Envelope":
        user = [str(field) for field in actor or ()]
        return cls(name, arguments, VERSION, this_process(), str(arguments.get("dag_id", "")), user)

    @property
    def on_behalf_of(self) -> Actor | None:
        return Actor(self.user[0], Role(self.user[1]), self.user[2]) if self.user else None

    def encode(self) -> str:
        return codec.encode(list(self))

    @classmethod
    def decode(cls, text: str) -> "Envelope":
        """Stores of schema 1 and 2 hold only the name and the arguments."""
        envelope = cls(*codec.decode(text)[: len(cls._fields)])
        if envelope.version > VERSION:
            raise InvalidRequest(f"The command {envelope.name!r} is from a newer aioflow. Upgrade the leader first.")
        return envelope
