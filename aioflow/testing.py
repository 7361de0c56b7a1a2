"""Tools for testing DAGs."""

from aioflow.engine.virtual_clock import VirtualClock

__all__ = ["VirtualClock"]
