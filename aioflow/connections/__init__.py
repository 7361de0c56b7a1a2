"""Connections, variables, secrets, and the pooled clients that reach HTTP servers and databases."""

from aioflow.model.connection import Connection, get_connection
from aioflow.model.variable import Variable

__all__ = ["Connection", "Variable", "get_connection"]
