"""Listing the files that match a pattern, each with a version. Everything here blocks, and runs in a thread."""

import glob
import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from math import inf
from typing import Any
from urllib.parse import urlsplit

from aioflow.connections.services import require
from aioflow.model.settings.connection import get_connection
from aioflow.sensors._folders import absolute
from aioflow.sensors._listing import is_pattern

S3 = ("s3", "s3a")
WITH_LOGIN = ("sftp", "ssh", "ftp")
# What fsspec's file systems call a time of writing or a digest of the content.
_STAMPS = ("mtime", "LastModified", "last_modified", "updated", "modify", "modified", "created", "ETag", "etag")

Versions = dict[str, str]
"""By path below the folder."""


def split_pattern(pattern: str) -> tuple[str, str]:
    """The folder, with its last slash, that has no wildcard, and the rest."""
    parts = pattern.split("/")
    fixed = next((at for at, part in enumerate(parts) if is_pattern(part)), len(parts) - 1)
    return "".join(f"{part}/" for part in parts[:fixed]), "/".join(parts[fixed:])


class LocalFiles:
    seconds_per_file = 0.001
    """Listings are at least this far apart for each file, which keeps them under a hundredth of the time."""

    def __init__(self, folder: str, pattern: str) -> None:
        self.spelling, self.folder = folder, absolute(folder)
        self._pattern = pattern

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    @staticmethod
    def written_at(version: str) -> float:
        return int(version.split()[1]) / 1e9

    def every(self) -> Versions:
        # `glob` would take a folder that it cannot read for an empty one.
        os.scandir(self.folder).close()
        return self.some(glob.iglob(self._pattern, root_dir=self.folder, recursive=True))

    def some(self, names: Iterable[str]) -> Versions:
        versions, prefix = {}, self.path("")
        for name in names:
            try:
                found = os.stat(prefix + name)
            except OSError:
                continue
            if stat.S_ISREG(found.st_mode):
                # Without the inode, which a remount or a restored volume changes for every file.
                versions[name] = f"{found.st_size} {found.st_mtime_ns}"
        return versions


class RemoteFiles:
    seconds_per_file = 0.01

    def __init__(self, folder: str, pattern: str, conn_id: str | None, options: Mapping[str, Any]) -> None:
        self.spelling = self.folder = folder
        self._pattern = pattern
        self._conn_id = conn_id
        self._options = options

    def path(self, name: str) -> str:
        return self.folder + name

    def every(self) -> Versions:
        """It connects anew each time, so neither a dropped connection nor expired credentials last."""
        fsspec = require("fsspec", "NewFiles with a URL", "paths")
        options = {**self._credentials(), **self._options, "skip_instance_cache": True}
        system, root = fsspec.url_to_fs(self.folder, **options)
        root = f"{root.rstrip('/')}/"
        try:
            found = system.glob(root + self._pattern, detail=True)
        finally:
            if urlsplit(self.folder).scheme in ("sftp", "ssh"):
                system.client.close()
        versions = {}
        for path, about in found.items():
            name = path.removeprefix(root)
            if about["type"] == "file" and name and not self._is_hidden(name):
                stamps = (str(about[stamp]) for stamp in _STAMPS if about.get(stamp))
                versions[name] = f"{about['size']} {next(stamps, '')} {about.get('ETag', '')}"
        return versions

    @staticmethod
    def written_at(version: str) -> float:
        stamp = version.partition(" ")[2].rpartition(" ")[0]
        if len(stamp.partition(".")[0]) == 14:
            # FTP's form has no separators.
            stamp = f"{stamp[:8]}T{stamp[8:]}"
        with suppress(ValueError):
            return float(stamp)
        with suppress(ValueError):
            moment = datetime.fromisoformat(stamp)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return inf

    def _is_hidden(self, name: str) -> bool:
        """As in a local folder, wildcards pass over the names under which many tools upload."""
        return "/." in f"/{name}" and "/." not in f"/{self._pattern}"

    def _credentials(self) -> dict[str, Any]:
        if urlsplit(self.folder).scheme in S3:
            from aioflow.hooks.aws import AwsBaseHook

            return AwsBaseHook(self._conn_id or AwsBaseHook.default_conn_name, client_type="s3").s3fs_options()
        if self._conn_id is None:
            return {}
        connection = get_connection(self._conn_id)
        given = {"username": connection.login, "password": connection.password, "port": connection.port}
        given["key_filename"] = connection.extra_dejson.get("key_file")
        return {name: value for name, value in given.items() if value}
