"""`ObjectStoragePath`: a path on any file system that fsspec has, with credentials from a connection."""

import functools
import glob
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from aioflow.connections.services import require
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.aws import AwsBaseHook
from aioflow.secrets.masking import register_fields

_LOCAL = ("", "file", "local")
# These read only the path's text, so a DAG file can use them while it loads, with no connection.
_PURE = {
    *("anchor", "as_posix", "as_uri", "is_absolute", "is_relative_to", "joinpath", "match", "name", "parent"),
    *("parents", "parts", "path", "protocol", "stem", "suffix", "suffixes", "with_name", "with_stem", "with_suffix"),
}


@dataclass(init=False, repr=False)
class ObjectStoragePath:
    """A path on any file system of fsspec, with the blocking methods of `pathlib.Path`. It needs the `paths` extra.

    It can be a template, and can pass through XCom. `s3://conn_id@bucket/key` uses that AWS connection, and needs
    `s3fs`. Other protocols take their credentials as keywords, which travel with the path.
    """

    url: str
    conn_id: str | None
    options: dict[str, Any]

    template_fields = ("url",)

    def __init__(self, *parts: Any, protocol: str | None = None, conn_id: str | None = None, **options: Any) -> None:
        first, *rest = parts or (".",)
        if isinstance(first, ObjectStoragePath):
            conn_id, options = conn_id or first.conn_id, first.options | options
            first = first.url
        first = os.fspath(first)
        if "://" in first and (named := urlsplit(first).netloc.rpartition("@")[0]):
            first, conn_id = first.replace(f"{named}@", "", 1), conn_id or named
        self.url = str(_upath()(first, *map(str, rest), protocol=protocol))
        self.conn_id, self.options = conn_id, options
        # They travel with the path, and an XCom is encrypted and masked only for a known secret.
        register_fields(options)

    def __str__(self) -> str:
        return self.url.replace("://", f"://{self.conn_id}@", 1) if self.conn_id and not self._is_local else self.url

    def __repr__(self) -> str:
        return f"ObjectStoragePath({str(self)!r})"

    def __hash__(self) -> int:
        return hash(self.url)

    def __lt__(self, other: "ObjectStoragePath") -> bool:
        return self.url < other.url

    def __truediv__(self, name: Any) -> "ObjectStoragePath":
        return ObjectStoragePath(self, name)

    def __fspath__(self) -> str:
        if not self._is_local:
            raise TypeError(f"{self} is not a local file. Pass path.open() instead of the path.")
        return str(self.path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(_upath(), name):
            raise AttributeError(f"ObjectStoragePath has no attribute {name!r}.")
        found = getattr(_upath()(self.url) if name in _PURE else self._opened(), name)
        if name == "fs" or not callable(found):
            return self._wrap(found)

        @functools.wraps(found)
        def call(*args: Any, **kwargs: Any) -> Any:
            plain = (_upath()(each.url) if isinstance(each, ObjectStoragePath) else each for each in args)
            result = found(*plain, **kwargs)
            return result if name == "open" else self._wrap(result)

        return call

    @property
    def bucket(self) -> str:
        return urlsplit(self.url).netloc

    container = bucket

    @property
    def key(self) -> str:
        return str(self.path.removeprefix(self.bucket).lstrip("/"))

    def size(self) -> int:
        return int(self.fs.size(self.path))

    def checksum(self) -> int:
        return int(self.fs.checksum(self.path))

    def sign(self, expiration: int = 100, **options: Any) -> str:
        return str(self.fs.sign(self.path, expiration=expiration, **options))

    def read_block(self, offset: int, length: int | None, delimiter: bytes | None = None) -> bytes:
        return bytes(self.fs.read_block(self.path, offset, length, delimiter))

    def copy(self, dst: "str | ObjectStoragePath", recursive: bool = False) -> None:
        """Within a store or between two. A file that is copied to a folder goes inside it."""
        target = ObjectStoragePath(dst)
        if not self.is_dir():
            self._copy_file(target / self.name if str(dst).endswith("/") or target.is_dir() else target)
        elif not recursive:
            raise IsADirectoryError(f"{self} is a folder. Pass recursive=True.")
        else:
            # A local listing gives absolute paths.
            root = self._place if self._is_local else self.path
            for file in self.fs.find(root):
                inside = file.removeprefix(root).lstrip("/")
                (self / inside)._copy_file(target / inside)

    def move(self, path: "str | ObjectStoragePath", recursive: bool = False) -> None:
        if f"{ObjectStoragePath(path)._place}/".startswith(f"{self._place}/"):
            raise InvalidRequest(f"{self} cannot be moved into itself. Give another target.")
        self.copy(path, recursive)
        # Only on other stores does `rm` read a name such as "a[1].csv" as a pattern, and remove other files.
        self.fs.rm(self.path if self._is_local else glob.escape(self.path), recursive=recursive)

    def copy_into(self, target_dir: "str | ObjectStoragePath", recursive: bool = False) -> None:
        self.copy(ObjectStoragePath(target_dir, self.name), recursive)

    def move_into(self, target_dir: "str | ObjectStoragePath", recursive: bool = False) -> None:
        self.move(ObjectStoragePath(target_dir, self.name), recursive)

    def _copy_file(self, target: "ObjectStoragePath") -> None:
        if target._place == self._place:
            raise shutil.SameFileError(f"{self} and {target} are the same file.")
        with self.open("rb") as source:
            if target._is_local:
                target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as sink:
                shutil.copyfileobj(source, sink)

    @property
    def _is_local(self) -> bool:
        return self.protocol in _LOCAL

    @property
    def _place(self) -> str:
        """The same for every spelling of the path."""
        return (os.path.realpath(self) if self._is_local else self.url).rstrip("/")

    def _opened(self) -> Any:
        return _upath()(self.url, **self._credentials() | self.options)

    def _credentials(self) -> dict[str, Any]:
        if self.protocol in ("s3", "s3a"):
            return AwsBaseHook(self.conn_id or AwsBaseHook.default_conn_name, client_type="s3").s3fs_options()
        if self.conn_id and self.protocol not in (*_LOCAL, "memory"):
            raise InvalidRequest(
                f"Only S3 paths take their credentials from a connection, so {self} cannot use {self.conn_id!r}. "
                "Pass the file system's own options, such as token=, to ObjectStoragePath instead."
            )
        return {}

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, _upath()):
            return ObjectStoragePath(str(value), conn_id=self.conn_id, **self.options)
        if isinstance(value, Iterator):
            return map(self._wrap, value)
        return type(value)(map(self._wrap, value)) if type(value) in (list, tuple) else value


def _upath() -> Any:
    return require("upath", "ObjectStoragePath", "paths").UPath
