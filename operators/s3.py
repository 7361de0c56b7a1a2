"""Operators for S3's buckets and objects."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Unpack

from aioflow.exceptions import AirflowException, DagDefinitionError, InvalidRequest
from aioflow.hooks.s3 import S3Hook
from aioflow.model.host import overridable
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.runtime.context import Context, instance_of
from aioflow.model.templates.untrusted import ReturnsContent
from aioflow.operators.bash import check_exit, run_logged, scratch_folder

AWS_FIELDS = ("aws_conn_id", "region_name", "verify")


class S3Operator(BaseOperator):
    """What every S3 operator and sensor takes."""

    template_fields: Sequence[str] = AWS_FIELDS

    def __init__(
        self,
        *,
        aws_conn_id: str | None = S3Hook.default_conn_name,
        region_name: str | None = None,
        verify: bool | str | None = None,
        botocore_config: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.aws_conn_id = aws_conn_id
        self.region_name = region_name
        self.verify = verify
        self.botocore_config = botocore_config

    @cached_property
    def hook(self) -> S3Hook:
        return S3Hook(self.aws_conn_id, region_name=self.region_name, verify=self.verify, config=self.botocore_config)


class _BucketOperator(S3Operator):
    template_fields: Sequence[str] = ("bucket_name", *AWS_FIELDS)

    def __init__(self, *, bucket_name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bucket_name = bucket_name


class S3CreateBucketOperator(_BucketOperator):
    """Creates a bucket, unless it exists."""

    @overridable
    async def execute(self, context: Context) -> None:
        if await self.hook.check_for_bucket(self.bucket_name):
            self.log.info("The bucket %s already exists", self.bucket_name)
        else:
            await self.hook.create_bucket(self.bucket_name)


class S3DeleteBucketOperator(_BucketOperator):
    """Deletes a bucket. With `force_delete`, its objects go first."""

    def __init__(self, *, force_delete: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.force_delete = force_delete

    @overridable
    async def execute(self, context: Context) -> None:
        if await self.hook.check_for_bucket(self.bucket_name):
            await self.hook.delete_bucket(self.bucket_name, self.force_delete)
        else:
            self.log.info("The bucket %s does not exist", self.bucket_name)


class S3GetBucketTaggingOperator(ReturnsContent, _BucketOperator):
    """Returns a bucket's tags."""

    @overridable
    async def execute(self, context: Context) -> Any:
        try:
            return await self.hook.get_bucket_tagging(self.bucket_name)
        except Exception as error:
            if (getattr(error, "response", None) or {}).get("Error", {}).get("Code") == "NoSuchTagSet":
                return None
            raise


class S3PutBucketTaggingOperator(_BucketOperator):
    """Sets a bucket's tags."""

    def __init__(self, *, key: str | None = None, value: str | None = None, tag_set: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.key = key
        self.value = value
        self.tag_set = tag_set

    @overridable
    async def execute(self, context: Context) -> None:
        await self.hook.put_bucket_tagging(self.tag_set, self.key, self.value, self.bucket_name)


class S3DeleteBucketTaggingOperator(_BucketOperator):
    """Removes a bucket's tags."""

    @overridable
    async def execute(self, context: Context) -> None:
        await self.hook.delete_bucket_tagging(self.bucket_name)


class S3CreateObjectOperator(S3Operator):
    """Writes text or bytes to a key."""

    template_fields: Sequence[str] = ("s3_bucket", "s3_key", "data", *AWS_FIELDS)

    def __init__(
        self,
        *,
        s3_bucket: str | None = None,
        s3_key: str,
        data: str | bytes,
        replace: bool = False,
        encrypt: bool = False,
        acl_policy: str | None = None,
        encoding: str | None = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.s3_bucket = s3_bucket
        self.s3_key = s3_key
        self.data = data
        self.replace = replace
        self.encrypt = encrypt
        self.acl_policy = acl_policy
        self.encoding = encoding
        self.compression = compression

    @overridable
    async def execute(self, context: Context) -> None:
        target = (self.s3_key, self.s3_bucket, self.replace, self.encrypt)
        if isinstance(self.data, str):
            await self.hook.load_string(self.data, *target, self.encoding, self.acl_policy, self.compression)
        elif self.compression:
            raise InvalidRequest("compression applies only to text. Compress bytes before passing them.")
        else:
            await self.hook.load_bytes(self.data, *target, self.acl_policy)


class S3ReadObjectOperator(ReturnsContent, S3Operator):
    """Returns an object's text."""

    template_fields: Sequence[str] = ("s3_bucket", "s3_key", *AWS_FIELDS)

    def __init__(self, *, s3_bucket: str | None = None, s3_key: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.s3_bucket = s3_bucket
        self.s3_key = s3_key

    @overridable
    async def execute(self, context: Context) -> Any:
        return await self.hook.read_key(self.s3_key, self.s3_bucket)


class S3CopyObjectOperator(S3Operator):
    """Copies an object of up to 5 GB."""

    template_fields: Sequence[str] = (
        *("source_bucket_key", "dest_bucket_key", "source_bucket_name", "dest_bucket_name"),
        *AWS_FIELDS,
    )

    def __init__(
        self,
        *,
        source_bucket_key: str,
        dest_bucket_key: str,
        source_bucket_name: str | None = None,
        dest_bucket_name: str | None = None,
        source_version_id: str | None = None,
        acl_policy: str | None = None,
        meta_data_directive: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source_bucket_key = source_bucket_key
        self.dest_bucket_key = dest_bucket_key
        self.source_bucket_name = source_bucket_name
        self.dest_bucket_name = dest_bucket_name
        self.source_version_id = source_version_id
        self.acl_policy = acl_policy
        self.meta_data_directive = meta_data_directive

    @overridable
    async def execute(self, context: Context) -> None:
        await self.hook.copy_object(
            self.source_bucket_key,
            self.dest_bucket_key,
            self.source_bucket_name,
            self.dest_bucket_name,
            self.source_version_id,
            self.acl_policy,
            self.meta_data_directive,
        )


class S3DeleteObjectsOperator(S3Operator):
    """Deletes `keys`, or those that match a prefix and dates.

    Unlike in Airflow, it deletes nothing if the prefix is empty and there are no dates, or if a template for either
    comes out empty.
    """

    template_fields: Sequence[str] = ("keys", "bucket", "prefix", "from_datetime", "to_datetime", *AWS_FIELDS)

    def __init__(
        self,
        *,
        bucket: str,
        keys: str | list[str] | None = None,
        prefix: str | None = None,
        from_datetime: datetime | str | None = None,
        to_datetime: datetime | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (keys is None) == (prefix is None and from_datetime is None and to_datetime is None):
            raise DagDefinitionError(f"Task {self.task_id!r} needs either keys, or a prefix or dates, but not both.")
        self.bucket = bucket
        self.keys = keys
        self.prefix = prefix
        self.from_datetime = from_datetime
        self.to_datetime = to_datetime
        self._filters = [
            name for name in ("prefix", "from_datetime", "to_datetime") if getattr(self, name) not in (None, "")
        ]

    @overridable
    async def execute(self, context: Context) -> None:
        keys = self.keys
        if keys is None:
            # A template that renders to nothing must not widen what is deleted.
            if empty := [name for name in self._filters or ["keys or prefix"] if not getattr(self, name, None)]:
                self.log.warning("Nothing was deleted, since %s came out empty", " and ".join(empty))
                return
            since, until = _moment(self.from_datetime), _moment(self.to_datetime)
            keys = await self.hook.list_keys(self.bucket, self.prefix, from_datetime=since, to_datetime=until)
        await self.hook.delete_objects(self.bucket, keys or [])


def _moment(value: datetime | str | None) -> datetime | None:
    if not value:
        return None
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class _ListOperator(S3Operator):
    template_fields: Sequence[str] = ("bucket", "prefix", "delimiter", *AWS_FIELDS)
    xcom_from_outside = True

    def __init__(self, *, bucket: str, prefix: str = "", delimiter: str = "", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bucket = bucket
        self.prefix = prefix
        self.delimiter = delimiter


class S3ListOperator(_ListOperator):
    """Returns the keys under a prefix."""

    def __init__(self, *, apply_wildcard: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.apply_wildcard = apply_wildcard

    @overridable
    async def execute(self, context: Context) -> Any:
        return await self.hook.list_keys(self.bucket, self.prefix, self.delimiter, apply_wildcard=self.apply_wildcard)


class S3ListPrefixesOperator(_ListOperator):
    """Returns the folders under a prefix."""

    @overridable
    async def execute(self, context: Context) -> Any:
        return await self.hook.list_prefixes(self.bucket, self.prefix, self.delimiter)


class S3FileTransformOperator(BaseOperator):
    """Downloads an object, runs `transform_script SOURCE DESTINATION *script_args`, and uploads the result."""

    template_fields: Sequence[str] = (
        *("source_s3_key", "dest_s3_key", "script_args", "source_aws_conn_id", "dest_aws_conn_id"),
    )

    def __init__(
        self,
        *,
        source_s3_key: str,
        dest_s3_key: str,
        transform_script: str,
        script_args: Sequence[str] = (),
        source_aws_conn_id: str | None = S3Hook.default_conn_name,
        source_verify: bool | str | None = None,
        dest_aws_conn_id: str | None = S3Hook.default_conn_name,
        dest_verify: bool | str | None = None,
        replace: bool = False,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.source_s3_key = source_s3_key
        self.dest_s3_key = dest_s3_key
        self.transform_script = transform_script
        self.script_args = script_args
        self.source_aws_conn_id = source_aws_conn_id
        self.source_verify = source_verify
        self.dest_aws_conn_id = dest_aws_conn_id
        self.dest_verify = dest_verify
        self.replace = replace

    @overridable
    async def execute(self, context: Context) -> None:
        reader = S3Hook(self.source_aws_conn_id, verify=self.source_verify)
        writer = S3Hook(self.dest_aws_conn_id, verify=self.dest_verify)
        ti = instance_of(context)
        async with scratch_folder(ti.host) as folder:
            source = await reader.download_file(self.source_s3_key, local_path=folder)
            result = os.path.join(folder, "result")
            argv = [self.transform_script, source, result, *map(str, self.script_args or ())]
            status, last_line = await run_logged(ti, argv)
            check_exit(self.transform_script, status, (), last_line)
            if not os.path.exists(result):
                raise AirflowException(
                    f"{self.transform_script} wrote nothing. Its second argument is the file to write."
                )
            await writer.load_file(result, self.dest_s3_key, replace=self.replace)


class LocalFilesystemToS3Operator(S3Operator):
    """Uploads a local file."""

    template_fields: Sequence[str] = ("filename", "dest_key", "dest_bucket", *AWS_FIELDS)

    def __init__(
        self,
        *,
        filename: str,
        dest_key: str,
        dest_bucket: str | None = None,
        replace: bool = False,
        encrypt: bool = False,
        gzip: bool = False,
        acl_policy: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filename = filename
        self.dest_key = dest_key
        self.dest_bucket = dest_bucket
        self.replace = replace
        self.encrypt = encrypt
        self.gzip = gzip
        self.acl_policy = acl_policy

    @overridable
    async def execute(self, context: Context) -> None:
        await self.hook.load_file(
            self.filename, self.dest_key, self.dest_bucket, self.replace, self.encrypt, self.gzip, self.acl_policy
        )
