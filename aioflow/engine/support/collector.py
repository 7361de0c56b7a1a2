"""Keeping the engine's long-lived objects out of the garbage collector's passes, which stop the whole process.

A full pass visits every tracked object, so 300,000 polling waits would stall the host for half a second. The
collector's settings are the host's, but whether one of our own objects is tracked is not. An untracked object is still
freed by its reference count. Only a cycle through it is never found, so whoever hides one must reveal it again.
"""

import gc
from collections.abc import Callable
from typing import Any

# Py_TPFLAGS_HAVE_GC.
_CAN_BE_TRACKED = 1 << 14


def _function(name: str) -> Callable[[Any], object]:
    """Of CPython's stable C API. Where that is out of reach, objects stay tracked."""
    try:
        import ctypes

        return ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi))
    except (ImportError, AttributeError):
        return id


_untrack, _track = _function("PyObject_GC_UnTrack"), _function("PyObject_GC_Track")


def hide(owner: object, *parts: object) -> None:
    """Each is None, a container or an instance of one of our own classes.

    A pass also visits a container's items. Hide no dict that goes on growing: a new item brings it back as young.
    """
    for each in owner, *parts:
        if gc.is_tracked(each):
            _untrack(each)


def reveal(owner: object, *parts: object) -> None:
    """It does nothing unless the owner is hidden."""
    for each in () if gc.is_tracked(owner) else (owner, *parts):
        if type(each).__flags__ & _CAN_BE_TRACKED and not gc.is_tracked(each):
            _track(each)
