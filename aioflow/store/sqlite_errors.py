"""SQLite's errors, in words that say what to do."""

from pathlib import Path

from aioflow.exceptions import StoreDamaged, StoreError


def is_locked(error: BaseException | None) -> bool:
    name = getattr(error, "sqlite_errorname", "")
    return isinstance(error, BlockingIOError) or name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


def is_damaged(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def explain(error: Exception, path: Path) -> StoreError:
    if is_damaged(error):
        return StoreDamaged(
            f"{path} is damaged or is not a database ({error}). It was left as it is. Restore a backup."
        )
    if is_locked(error):
        return StoreError(f"Another program is holding the write lock of {path}.")
    return StoreError(f"The store {path} failed: {error}. Check the disk's free space and the file's permissions.")
