"""Fixtures for pytest. They are plain, so that they serve any plugin that runs async tests."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from aioflow.testing import ThrowawayEngine, VirtualClock


@pytest.fixture
def aioflow_clock() -> "VirtualClock":
    """A virtual clock at 2030-01-01 UTC. Override this fixture to start at another time."""
    from aioflow.testing import VirtualClock

    return VirtualClock()


@pytest.fixture
def aioflow_engine(aioflow_clock: "VirtualClock") -> Callable[..., "ThrowawayEngine"]:
    """Makes throwaway engines on `aioflow_clock`: `async with aioflow_engine([dag]) as engine`."""
    from aioflow.testing import ThrowawayEngine

    return partial(ThrowawayEngine, clock=aioflow_clock)
