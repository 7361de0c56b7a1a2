"""Ending all that a process has started, however it has detached itself."""

import contextlib
import ctypes
import glob
import os
import signal
import sys
from collections.abc import Collection

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, a descendant whose parent ends becomes this process's child. Elsewhere its group must serve."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_group(leader: int) -> None:
    # The leader may not have made its group yet.
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(leader, signal.SIGKILL)


def kill_adopted(spare: Collection[int] = ()) -> None:
    """Kill this process's children, then the orphans that this leaves to it, until there are none."""
    beyond_reach = set(spare)
    while strays := _children() - beyond_reach:
        for pid in strays:
            try:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            except OSError:
                beyond_reach.add(pid)


def _children() -> set[int]:
    me = os.getpid()
    found = set()
    for folder in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError, IndexError), open(f"{folder}/stat", "rb", buffering=0) as stream:
            if int(stream.read(512).rpartition(b")")[2].split()[1]) == me:
                found.add(int(folder.rpartition("/")[2]))
    return found
