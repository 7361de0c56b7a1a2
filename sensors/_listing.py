"""Looking for many paths and patterns under one folder. Everything here blocks, and runs in a thread."""

import glob
import os
import re
import stat
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fnmatch import fnmatch

NAME = "{name}"
# With more keys than this, one listing is cheaper than asking for each.
_FEW = 16
# A pattern's later matches are looked at once these have gone.
_MOST_MATCHES = 1000
_WILDCARD = re.compile(r"[*?\[\]]")

# Each path that matches, with a value that changes whenever its content does.
Matches = dict[str, Hashable]


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


class Patterns:
    """Finds the keys whose first part matches a name, by their literal ends and without trying each."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._by_shape: dict[tuple[int, int], dict[str, list[str]]] = {}
        for key in keys:
            self.add(key)

    def add(self, key: str) -> None:
        head, tail = _ends(key)
        self._by_shape.setdefault((len(head), len(tail)), {}).setdefault(head + tail, []).append(key)

    def discard(self, key: str) -> None:
        head, tail = _ends(key)
        by_ends = self._by_shape[len(head), len(tail)]
        by_ends[head + tail].remove(key)
        if not by_ends[head + tail]:
            del by_ends[head + tail]

    def matching(self, name: str) -> Iterator[str]:
        for (head, tail), by_ends in self._by_shape.items():
            for key in by_ends.get(name[:head] + name[len(name) - tail :], ()):
                # As in a shell, a wildcard passes over the hidden names under which many tools upload.
                if (name[0] != "." or key[0] == ".") and fnmatch(name, key.partition(os.sep)[0]):
                    yield key


def nearest_folder(path: str) -> tuple[str, int, int]:
    """The folder itself or its closest ancestor that exists, and its identity."""
    while True:
        try:
            found = os.stat(path)
            if stat.S_ISDIR(found.st_mode):
                return path, found.st_dev, found.st_ino
        except OSError:
            pass
        path, child = os.path.split(path)
        if not child:
            return path, 0, 0


def look(folder: str, keys: Sequence[str], marker: str | None, recursive: bool) -> dict[str, Matches | str]:
    """The matches of each key that has some, or the reason why those that it has do not count."""
    patterns = list(filter(is_pattern, keys)) if is_pattern("".join(keys)) else []
    flat = [key for key in patterns if os.sep not in key and not (recursive and key == "**")]
    names = _names(folder) if flat or len(keys) > _FEW else None
    # Folded, since the file system may ignore case: `stat` has the last word.
    folded = None if names is None else {name.casefold() for name in names}
    # A name with brackets may be meant as it stands, so every key is tried that way too.
    candidates = {key: [key] for key in keys if folded is None or os.sep in key or key.casefold() in folded}
    if flat and names:
        index = Patterns(flat)
        for name in names:
            for key in index.matching(name):
                candidates.setdefault(key, []).append(name)
    for key in set(patterns).difference(flat) if len(flat) < len(patterns) else ():
        candidates.setdefault(key, []).extend(glob.iglob(key, root_dir=folder, recursive=recursive))
    found = {key: _examine(folder, sorted(paths), marker) for key, paths in candidates.items()}
    return {key: matches for key, matches in found.items() if matches}


def _names(folder: str) -> list[str] | None:
    try:
        return os.listdir(folder)
    except PermissionError:
        return None
    except OSError:
        return []


def _examine(folder: str, names: list[str], marker: str | None) -> Matches | str:
    matches: Matches = {}
    reason = ""
    for name in names:
        path = os.path.join(folder, name)
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            reason = f"{path} cannot be read: {error.strerror}"
            continue
        is_folder = stat.S_ISDIR(found.st_mode)
        if marker is not None:
            beside, own_name = os.path.split(path)
            wanted = os.path.join(path if is_folder and NAME not in marker else beside, marker.replace(NAME, own_name))
            if wanted == path:
                continue
            if not os.path.exists(wanted):
                reason = f"the marker {wanted} is missing"
                continue
        version = _folder_version(path) if is_folder else _version(found)
        if version is None:
            reason = f"the folder {path} holds no file"
            continue
        matches[path] = version
        if len(matches) == _MOST_MATCHES:
            break
    return matches or reason


def _version(found: os.stat_result) -> Hashable:
    return found.st_ino, found.st_size, found.st_mtime_ns


def _folder_version(path: str) -> Hashable:
    versions = set()
    for parent, _, names in os.walk(path):
        for name in names:
            try:
                versions.add(hash((parent, name, _version(os.stat(os.path.join(parent, name))))))
            except OSError:
                continue
    return hash(frozenset(versions)) if versions else None


def _ends(key: str) -> tuple[str, str]:
    """What the pattern's first part has before its first wildcard, and after its last."""
    parts = _WILDCARD.split(key.partition(os.sep)[0])
    return parts[0], parts[-1]
