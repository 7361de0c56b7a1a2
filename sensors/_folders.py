"""Which folder a path leads to, and whether its entries have changed. Everything here blocks, and runs in a thread.

A local folder's change time vouches for its entries, so an unchanged folder costs one `stat`. That holds only once the
time is 2 s old, since a younger one could hide a second change in the same tick.
"""

import functools
import os
import stat
import time
from collections.abc import Hashable
from pathlib import Path

# These change a folder's times with each of its entries. Network and FUSE mounts may cache times, or make them up.
_LOCAL = frozenset(("btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"))
# Times are coarse, so a second change this soon after the first may leave them as they were.
_COARSEST_TIME = 2.0
_ABSENT = "absent"
_MOUNTS = "/proc/self/mountinfo"

Place = tuple[str, int, int]


def absolute(path: str) -> str:
    """Unlike `abspath`, this keeps `..`: after a link, it leads to the parent of the link's target."""
    return str(Path(path).absolute()) if os.pardir in path else os.path.abspath(path)


def locate(folder: str) -> tuple[Place, Hashable]:
    """The folder itself or its closest ancestor that exists, with its identity, and a stamp.

    While the stamp stays the same, so do the folder's entries. It is `None` where that cannot be guaranteed.
    """
    path, readable = folder, True
    while True:
        now = time.time()
        try:
            found = os.stat(path)
            if stat.S_ISDIR(found.st_mode):
                break
        except OSError as error:
            readable = readable and isinstance(error, FileNotFoundError | NotADirectoryError)
        path, child = os.path.split(path)
        if not child:
            return (path, 0, 0), None
    place = path, found.st_dev, found.st_ino
    if path != folder:
        return place, _ABSENT if readable else None
    if found.st_ctime > now - _COARSEST_TIME or found.st_dev not in _local_devices(now // 60):
        return place, None
    return place, (place, found.st_ctime_ns, found.st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _local_devices(minute: float) -> frozenset[int]:
    """Read again each minute, since a new mount may take the number of an old one."""
    try:
        with open(_MOUNTS, encoding="ascii", errors="replace") as lines:
            mounts = [(line.split()[2], line.partition(" - ")[2].partition(" ")[0]) for line in lines]
    except OSError:
        return frozenset()
    return frozenset(os.makedev(*map(int, device.split(":"))) for device, kind in mounts if kind in _LOCAL)
