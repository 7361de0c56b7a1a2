"""Connections, variables, secrets, and the pooled clients that reach HTTP servers and databases."""

from aioflow.connections.connection import Connection, get_connection
from aioflow.connections.variable import Variable

__all__ = ["Connection", "Variable", "get_connection"]
