"""Amazon S3 and stores that speak its protocol, on boto3."""

import contextlib
import gzip as gzip_module
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import IO, Any

from aioflow.connections import secrets
from aioflow.connections.services import require
from aioflow.exceptions import AirflowException, AirflowNotFoundException, InvalidRequest
from aioflow.hooks.aws import AwsBaseHook
from aioflow.hooks.plumbing import extras, threaded
from aioflow.model.host import running

_URL = re.compile(r"s3[an]?://([^/]+)/*(.*)", re.IGNORECASE | re.DOTALL)
_PATH_STYLE = re.compile(r"https?://s3[.-][^/]*amazonaws\.com/([^/]+)/*(.*)", re.DOTALL)
_HOST_STYLE = re.compile(r"https?://([^/]+?)\.s3[.-][^/]*amazonaws\.com/*(.*)", re.DOTALL)
_MOST_DELETED_AT_ONCE = 1000


def literal_prefix(wildcard: str) -> str:
    return re.split(r"[\[*?]", wildcard, maxsplit=1)[0]


def _stop_with_attempt() -> Callable[..., None]:
    """A thread cannot be cancelled, so long work calls this between its steps."""
    ti = running.get()
    # Callbacks of a stopped try run under the same `ti`, and must be able to finish their own work.
    stopped_before = ti is None or ti.stopping is not None

    def check(*progress: Any) -> None:
        if not stopped_before and ti is not None and ti.stopping is not None:
            raise AirflowException("The S3 call was stopped with its task.")

    return check


class S3Hook(AwsBaseHook):
    """A `key` may be a whole `s3://bucket/key` URL when no `bucket_name` is given."""

    def __init__(
        self,
        aws_conn_id: str | None = AwsBaseHook.default_conn_name,
        transfer_config_args: dict[str, Any] | None = None,
        extra_args: dict[str, Any] | None = None,
        *,
        verify: bool | str | None = None,
        region_name: str | None = None,
        config: Any = None,
    ) -> None:
        super().__init__(aws_conn_id, verify, region_name, "s3", config)
        self.transfer_config_args = transfer_config_args or {}
        self.extra_args = dict(extra_args or {})

    @staticmethod
    def parse_s3_url(s3url: str) -> tuple[str, str]:
        match = _URL.fullmatch(s3url) or _PATH_STYLE.fullmatch(s3url) or _HOST_STYLE.fullmatch(s3url)
        if match is None:
            raise InvalidRequest(f"{s3url!r} names no bucket. Write s3://bucket/key, or give the bucket's name too.")
        return match[1], match[2]

    @staticmethod
    def get_s3_bucket_key(
        bucket: str | None, key: str, bucket_param_name: str = "bucket_name", key_param_name: str = "key"
    ) -> tuple[str, str]:
        if bucket is None:
            return S3Hook.parse_s3_url(key)
        if _URL.fullmatch(key):
            raise InvalidRequest(f"{key_param_name} is the whole URL {key!r}, so leave out {bucket_param_name}.")
        return bucket, key

    def locate(self, key: str, bucket_name: str | None = None) -> tuple[str, str]:
        """The bucket and key, with the connection's bucket as the default."""
        return self.get_s3_bucket_key(bucket_name or (None if "://" in key else self._bucket(None)), key)

    def _bucket(self, bucket_name: str | None) -> str:
        if bucket_name:
            return bucket_name
        service = extras(self.connection, "aws").get("service_config", {}).get("s3", {})
        if default := service.get("bucket_name") or self.connection.schema:
            return str(default)
        raise InvalidRequest("No S3 bucket is named. Give bucket_name, or write the key as s3://bucket/key.")

    @threaded
    def test_connection(self) -> tuple[bool, str]:
        try:
            self.conn.list_buckets()
        except Exception as error:
            return False, secrets.mask(str(error))
        return True, "Connection successfully tested"

    # Buckets

    @threaded
    def check_for_bucket(self, bucket_name: str | None = None) -> bool:
        return self._if_found(self.conn.head_bucket, Bucket=self._bucket(bucket_name)) is not None

    @threaded
    def get_bucket(self, bucket_name: str | None = None) -> Any:
        return self.resource.Bucket(self._bucket(bucket_name))

    @threaded
    def create_bucket(self, bucket_name: str | None = None, region_name: str | None = None) -> None:
        region = region_name or self.conn_region_name
        # S3 refuses to be told its default region.
        default = region in ("us-east-1", "aws-global")
        where = {} if default else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        self.conn.create_bucket(Bucket=self._bucket(bucket_name), **where)

    @threaded
    def delete_bucket(self, bucket_name: str, force_delete: bool = False) -> None:
        if force_delete:
            self.delete_objects(bucket_name, self.list_keys(bucket_name))
        self.conn.delete_bucket(Bucket=bucket_name)

    @threaded
    def get_bucket_tagging(self, bucket_name: str | None = None) -> list[dict[str, str]] | None:
        found = self._if_found(self.conn.get_bucket_tagging, "NoSuchTagSet", Bucket=self._bucket(bucket_name))
        return None if found is None else list(found["TagSet"])

    @threaded
    def put_bucket_tagging(
        self,
        tag_set: dict[str, str] | list[dict[str, str]] | None = None,
        key: str | None = None,
        value: str | None = None,
        bucket_name: str | None = None,
    ) -> None:
        if (key is None) != (value is None):
            raise InvalidRequest("A bucket's tag needs both key and value.")
        tags = dict(tag_set) if isinstance(tag_set, dict) else {tag["Key"]: tag["Value"] for tag in tag_set or ()}
        if key is not None and value is not None:
            tags[key] = value
        tagging = {"TagSet": [{"Key": name, "Value": text} for name, text in tags.items()]}
        self.conn.put_bucket_tagging(Bucket=self._bucket(bucket_name), Tagging=tagging)

    @threaded
    def delete_bucket_tagging(self, bucket_name: str | None = None) -> None:
        self.conn.delete_bucket_tagging(Bucket=self._bucket(bucket_name))

    # Listing

    def _list(
        self, part: str, bucket: str | None, prefix: str | None, page_size: int | None = None, **options: str | None
    ) -> Iterator[dict[str, Any]]:
        stop = _stop_with_attempt()
        for page in self.conn.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket(bucket),
            Prefix=prefix or "",
            PaginationConfig={"PageSize": page_size},
            **{name: value for name, value in options.items() if value},
        ):
            stop()
            # An empty page has no such field at all.
            yield from page.get(part, ())

    @threaded
    def list_keys(
        self,
        bucket_name: str | None = None,
        prefix: str | None = None,
        delimiter: str | None = None,
        page_size: int | None = None,
        max_items: int | None = None,
        start_after_key: str | None = None,
        from_datetime: datetime | None = None,
        to_datetime: datetime | None = None,
        object_filter: Callable[..., list[str]] | None = None,
        apply_wildcard: bool = False,
    ) -> list[str]:
        wildcard = prefix if apply_wildcard and prefix and "*" in prefix else None
        stem = literal_prefix(wildcard) if wildcard else prefix
        listed = self._list("Contents", bucket_name, stem, page_size, Delimiter=delimiter, StartAfter=start_after_key)
        found = [item for item in islice(listed, max_items) if not wildcard or fnmatchcase(item["Key"], wildcard)]
        if object_filter is not None:
            return object_filter(found, from_datetime, to_datetime)
        return [
            item["Key"]
            for item in found
            if (from_datetime is None or item["LastModified"] >= from_datetime)
            and (to_datetime is None or item["LastModified"] <= to_datetime)
        ]

    @threaded
    def list_prefixes(
        self,
        bucket_name: str | None = None,
        prefix: str | None = None,
        delimiter: str | None = None,
        page_size: int | None = None,
        max_items: int | None = None,
    ) -> list[str]:
        listed = self._list("CommonPrefixes", bucket_name, prefix, page_size, Delimiter=delimiter)
        return [item["Prefix"] for item in islice(listed, max_items)]

    @threaded
    def get_file_metadata(
        self, prefix: str, bucket_name: str | None = None, page_size: int | None = None, max_items: int | None = None
    ) -> list[dict[str, Any]]:
        return list(islice(self._list("Contents", bucket_name, prefix, page_size), max_items))

    @threaded
    def check_for_prefix(self, prefix: str, delimiter: str, bucket_name: str | None = None) -> bool:
        return bool(self.get_file_metadata(prefix.removesuffix(delimiter) + delimiter, bucket_name, 1, 1))

    @threaded
    def get_wildcard_key(self, wildcard_key: str, bucket_name: str | None = None, delimiter: str = "") -> Any:
        bucket, wildcard = self.locate(wildcard_key, bucket_name)
        for item in self._list("Contents", bucket, literal_prefix(wildcard), Delimiter=delimiter):
            if fnmatchcase(item["Key"], wildcard):
                return self.resource.Object(bucket, item["Key"])
        return None

    @threaded
    def check_for_wildcard_key(self, wildcard_key: str, bucket_name: str | None = None, delimiter: str = "") -> bool:
        return self.get_wildcard_key(wildcard_key, bucket_name, delimiter) is not None

    # Reading

    def _if_found(self, call: Callable[..., Any], absent: str = "404", **arguments: Any) -> Any:
        """Only "not there" is an answer. A refusal must not pass for one."""
        try:
            return call(**arguments)
        except self.conn.exceptions.ClientError as error:
            if error.response["Error"].get("Code") in (absent, "NoSuchBucket" if absent == "404" else absent):
                return None
            raise

    def _extra(self, direction: str) -> dict[str, Any]:
        """The `extra_args` that boto3 allows in an upload, or in a download."""
        manager = require("s3transfer.manager", "S3", "s3").TransferManager
        if unknown := self.extra_args.keys() - {*manager.ALLOWED_UPLOAD_ARGS, *manager.ALLOWED_DOWNLOAD_ARGS}:
            raise InvalidRequest(f"extra_args has {min(unknown)!r}, which is not an argument of S3 transfers.")
        allowed = getattr(manager, f"ALLOWED_{direction}_ARGS")
        return {name: value for name, value in self.extra_args.items() if name in allowed}

    def _transfer_options(self) -> dict[str, Any]:
        config = require("boto3.s3.transfer", "S3", "s3").TransferConfig(**self.transfer_config_args)
        return {"Config": config, "Callback": _stop_with_attempt()}

    @threaded
    def head_object(self, key: str, bucket_name: str | None = None) -> Any:
        bucket, key = self.locate(key, bucket_name)
        return self._if_found(self.conn.head_object, Bucket=bucket, Key=key, **self._extra("DOWNLOAD"))

    @threaded
    def check_for_key(self, key: str, bucket_name: str | None = None) -> bool:
        return self.head_object(key, bucket_name) is not None

    @threaded
    def get_key(self, key: str, bucket_name: str | None = None) -> Any:
        """A boto3 `Object`, whose own methods block."""
        found = self.resource.Object(*self.locate(key, bucket_name))
        found.load(**self._extra("DOWNLOAD"))
        return found

    @threaded
    def read_key(self, key: str, bucket_name: str | None = None) -> str:
        content = io.BytesIO()
        self._download(*self.locate(key, bucket_name), content)
        return content.getvalue().decode()

    @threaded
    def download_file(
        self,
        key: str,
        bucket_name: str | None = None,
        local_path: str | os.PathLike[str] | None = None,
        preserve_file_name: bool = False,
        use_autogenerated_subdir: bool = True,
    ) -> str:
        """Download into the folder `local_path`, and give the new file's path."""
        bucket, key = self.locate(key, bucket_name)
        folder = Path(local_path or tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            file: IO[bytes]
            if preserve_file_name:
                if use_autogenerated_subdir:
                    folder = Path(tempfile.mkdtemp(prefix="aioflow-", dir=folder))
                    undo.callback(folder.rmdir)
                file = (folder / key.rpartition("/")[2]).open("xb")
            else:
                file = tempfile.NamedTemporaryFile(prefix="aioflow-", dir=folder, delete=False)  # noqa: SIM115
            undo.callback(os.unlink, file.name)
            with file:
                self._download(bucket, key, file)
            undo.pop_all()
        return str(file.name)

    def _download(self, bucket: str, key: str, file: IO[bytes]) -> None:
        try:
            self.conn.download_fileobj(bucket, key, file, self._extra("DOWNLOAD"), **self._transfer_options())
        except self.conn.exceptions.ClientError as error:
            if error.response["Error"].get("Code") == "404":
                raise AirflowNotFoundException(f"s3://{bucket}/{key} does not exist.") from None
            raise

    @threaded
    def generate_presigned_url(
        self,
        client_method: str,
        params: dict[str, Any] | None = None,
        expires_in: int = 3600,
        http_method: str | None = None,
    ) -> str:
        return str(self.conn.generate_presigned_url(client_method, params, expires_in, http_method))

    # Writing

    @threaded
    def load_file_obj(
        self,
        file_obj: IO[bytes],
        key: str,
        bucket_name: str | None = None,
        replace: bool = False,
        encrypt: bool = False,
        acl_policy: str | None = None,
    ) -> None:
        bucket, key = self.locate(key, bucket_name)
        if not replace and self.check_for_key(key, bucket):
            raise InvalidRequest(f"s3://{bucket}/{key} already exists. Pass replace=True to overwrite it.")
        extra = self._extra("UPLOAD")
        if encrypt:
            extra["ServerSideEncryption"] = "AES256"
        if acl_policy:
            extra["ACL"] = acl_policy
        self.conn.upload_fileobj(file_obj, bucket, key, extra, **self._transfer_options())

    @threaded
    def load_file(
        self,
        filename: str | os.PathLike[str],
        key: str,
        bucket_name: str | None = None,
        replace: bool = False,
        encrypt: bool = False,
        gzip: bool = False,
        acl_policy: str | None = None,
    ) -> None:
        with contextlib.ExitStack() as files:
            file: IO[bytes] = files.enter_context(open(filename, "rb"))
            if gzip:
                plain, file = file, files.enter_context(tempfile.TemporaryFile())
                with gzip_module.GzipFile(Path(filename).name, "wb", fileobj=file) as packed:
                    shutil.copyfileobj(plain, packed)
                file.seek(0)
            self.load_file_obj(file, key, bucket_name, replace, encrypt, acl_policy)

    def load_bytes(
        self,
        bytes_data: bytes,
        key: str,
        bucket_name: str | None = None,
        replace: bool = False,
        encrypt: bool = False,
        acl_policy: str | None = None,
    ) -> Any:
        return self.load_file_obj(io.BytesIO(bytes_data), key, bucket_name, replace, encrypt, acl_policy)

    @threaded
    def load_string(
        self,
        string_data: str,
        key: str,
        bucket_name: str | None = None,
        replace: bool = False,
        encrypt: bool = False,
        encoding: str | None = None,
        acl_policy: str | None = None,
        compression: str | None = None,
    ) -> None:
        if compression not in (None, "gzip"):
            raise InvalidRequest(f"compression is {compression!r}. Use 'gzip' or None.")
        data = string_data.encode(encoding or "utf-8")
        data = gzip_module.compress(data) if compression else data
        self.load_bytes(data, key, bucket_name, replace, encrypt, acl_policy)

    @threaded
    def copy_object(
        self,
        source_bucket_key: str,
        dest_bucket_key: str,
        source_bucket_name: str | None = None,
        dest_bucket_name: str | None = None,
        source_version_id: str | None = None,
        acl_policy: str | None = None,
        meta_data_directive: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """S3 copies at most 5 GB this way. Further keywords go to boto3's `copy_object`."""
        source = dict(zip(("Bucket", "Key"), self.locate(source_bucket_key, source_bucket_name), strict=True))
        if source_version_id:
            source["VersionId"] = source_version_id
        bucket, key = self.locate(dest_bucket_key, dest_bucket_name)
        options = {"ACL": acl_policy, "MetadataDirective": meta_data_directive}
        given = {name: value for name, value in options.items() if value}
        return self.conn.copy_object(Bucket=bucket, Key=key, CopySource=source, **given, **kwargs)

    @threaded
    def delete_objects(self, bucket: str, keys: str | Iterable[str]) -> None:
        stop = _stop_with_attempt()
        remaining = iter([keys] if isinstance(keys, str) else keys)
        while batch := [{"Key": key} for key in islice(remaining, _MOST_DELETED_AT_ONCE)]:
            stop()
            # The reply is 200 even when some keys were refused.
            if errors := self.conn.delete_objects(Bucket=bucket, Delete={"Objects": batch}).get("Errors"):
                raise AirflowException(
                    f"S3 refused to delete {len(errors)} keys from {bucket}. "
                    f"The first is {errors[0]['Key']!r}: {errors[0].get('Message')}"
                )
