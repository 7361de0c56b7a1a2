"""Naming a process so that another on the same machine can tell at once that it has died."""

import os
from pathlib import Path


def own_identity() -> str:
    return f"{_machine()} {os.getpid()} {_started(os.getpid())}"


def is_dead(identity: str) -> bool:
    """False where that cannot be known, as for a process on another machine."""
    machine, pid, started = identity.split()[:3] if identity else ("", "", "")
    return machine == _machine() and _started(int(pid)) != started


def boot_id() -> str:
    """It tells apart two machines that have one name. It is empty where the system has none."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _machine() -> str:
    """Equal for two processes only if each can see the other's process id."""
    try:
        return f"{boot_id() or os.urandom(8).hex()}/{os.readlink('/proc/self/ns/pid')}/{os.getuid()}"
    except OSError:
        return os.urandom(8).hex()


def _started(pid: int) -> str:
    """When a living process began, which tells it from a later one with the same id."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return "-"
    return "-" if state == "Z" else fields[18]
