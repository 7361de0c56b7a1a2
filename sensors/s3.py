"""Waits for objects in S3. All waits under one prefix share a listing."""

import functools
import json
import os
import re
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple

from aioflow.exceptions import InvalidRequest
from aioflow.hooks.s3 import S3Hook
from aioflow.hooks.s3_buckets import literal_prefix
from aioflow.hooks.support import extras
from aioflow.model.host import Host, overridable
from aioflow.model.runtime.checks import Check, NotYet, Outage, Watch
from aioflow.model.runtime.context import Context, instance_of
from aioflow.model.runtime.invoke import call
from aioflow.model.sensor import SharedSensor
from aioflow.model.support.signature import signature_of
from aioflow.operators.s3 import AWS_FIELDS, S3Operator

Item = dict[str, Any]
# No retries here: the sensor's next check is the retry.
_POLLING = {"retries": {"total_max_attempts": 2, "mode": "standard"}, "connect_timeout": 10, "read_timeout": 30}


class Wanted(NamedTuple):
    stem: str
    """What every matching key begins with."""
    bucket: str
    pattern: str
    kind: str
    every_match: bool

    @property
    def folder(self) -> tuple[str, str]:
        return self.bucket, self.stem[: self.stem.rfind("/") + 1]

    def matches(self, key: str) -> bool:
        if self.kind == "regex":
            return re.match(self.pattern, key) is not None
        return fnmatchcase(key, self.pattern) if self.kind == "wildcard" else key == self.pattern

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.pattern}"


def search(client: Any, bucket: str, wanted: Iterable[Wanted]) -> dict[Wanted, list[Item]]:
    """Walk one listing. Keys come in order, so it skips what nobody waits for and stops after the last wait."""
    ahead = deque(sorted(wanted))
    prefix = os.path.commonprefix([ahead[0].stem, ahead[-1].stem])  # noqa: RUF071 - S3's prefixes are plain text
    request = {"Bucket": bucket, "Prefix": prefix}
    found: dict[Wanted, list[Item]] = defaultdict(list)
    position = {"StartAfter": start} if (start := ahead[0].stem[:-1]) >= prefix and start else {}
    while ahead:
        page = client.list_objects_v2(**request, **position)
        items = page.get("Contents", [])
        keys = [item["Key"] for item in items]
        last = keys[-1] if keys else ""
        unfinished = []
        while keys and ahead and ahead[0].stem <= last:
            one = ahead.popleft()
            if not _collect(one, items, bisect_left(keys, one.stem), found[one]):
                unfinished.append(one)
        ahead.extendleft(reversed(unfinished))
        if not page.get("IsTruncated"):
            break
        if keys and ahead and (start := ahead[0].stem[:-1]) > last:
            position = {"StartAfter": start}
        else:
            position = {"ContinuationToken": page["NextContinuationToken"]}
    return found


def _collect(one: Wanted, items: list[Item], start: int, matches: list[Item]) -> bool:
    """Add a page's matches. False if the next page may hold more."""
    for index in range(start, len(items)):
        key = items[index]["Key"]
        if one.matches(key):
            matches.append(items[index])
        if one.kind == "exact" or not key.startswith(one.stem) or (matches and not one.every_match):
            return True
    return False


@dataclass(frozen=True)
class S3Listing(Check):
    conn_id: str | None
    region_name: str | None
    verify: bool | str | None
    config: str
    folder: tuple[str, str]

    kind: ClassVar[str] = "s3"
    batch_size: ClassVar[int] = 1_000_000

    @property
    def time_limit(self) -> float:
        return 300.0

    def describe(self, key: tuple[Wanted, ...]) -> str:
        return ", ".join(map(str, key[:3])) + (f" and {len(key) - 3} more" if len(key) > 3 else "")

    def ask(self, host: Host, keys: Sequence[tuple[Wanted, ...]]) -> Mapping[Any, Any]:
        hook = S3Hook(self.conn_id, region_name=self.region_name, verify=self.verify)
        hook.config = _POLLING | (json.loads(self.config) or extras(hook.connection, "aws").get("config_kwargs", {}))
        client = hook.get_conn()
        by_folder = defaultdict(set)
        for key in keys:
            for one in key:
                by_folder[one.folder].add(one)
        found: dict[Wanted, list[Item]] = {}
        for (bucket, _), wanted in by_folder.items():
            found |= _search_or_explain(client, bucket, wanted)
        return {key: [found[one] for one in key] for key in keys if all(map(found.get, key))}


def _search_or_explain(client: Any, bucket: str, wanted: Iterable[Wanted]) -> dict[Wanted, list[Item]]:
    from botocore import exceptions

    try:
        return search(client, bucket, wanted)
    except client.exceptions.NoSuchBucket:
        return {}
    except exceptions.SSLError:
        raise
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise Outage(f"S3 cannot be reached: {error}") from None
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if status == 429 or status >= 500:
            raise Outage(f"S3 answered {status}: {error}") from None
        raise


class S3KeySensor(S3Operator, SharedSensor):
    """Waits until every one of `bucket_key` exists, and `check_fn` accepts the files that it matches.

    Waits in one bucket and folder share a listing. So it needs `s3:ListBucket`, and a store that lists keys in order,
    which S3's directory buckets do not. A missing bucket means "not yet".
    """

    template_fields: Sequence[str] = ("bucket_key", "bucket_name", *AWS_FIELDS)

    def __init__(
        self,
        *,
        bucket_key: str | Sequence[str],
        bucket_name: str | None = None,
        wildcard_match: bool = False,
        check_fn: Callable[..., Any] | None = None,
        use_regex: bool = False,
        metadata_keys: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if wildcard_match and use_regex:
            raise self.refusal("has both wildcard_match and use_regex. Keep one.")
        self.bucket_key = bucket_key
        self.bucket_name = bucket_name
        self.wildcard_match = wildcard_match
        self.check_fn = check_fn
        self.use_regex = use_regex
        self.metadata_keys = metadata_keys or ("Size", "Key")

    def _wanted(self) -> tuple[Wanted, ...]:
        keys = [self.bucket_key] if isinstance(self.bucket_key, str) else self.bucket_key
        wanted = tuple(self._want(*self.hook.locate(key, self.bucket_name)) for key in keys)
        if not wanted or not all(one.pattern for one in wanted):
            raise InvalidRequest(f"bucket_key is {self.bucket_key!r}, which names no object.")
        return wanted

    def _want(self, bucket: str, key: str) -> Wanted:
        every_match = self.check_fn is not None
        if self.use_regex:
            # A bad pattern must fail its own task here, and not the listing that others share.
            re.compile(key)
            plain = None if "|" in key else re.match(r"\^?((?:[\w/=-](?![*?{]))*)", key)
            return Wanted(plain[1] if plain else "", bucket, key, "regex", every_match)
        if self.wildcard_match:
            return Wanted(literal_prefix(key), bucket, key, "wildcard", every_match)
        return Wanted(key, bucket, key, "exact", False)

    def watch(self, context: Context) -> Watch:
        wanted = self._wanted()
        config = json.dumps(self.botocore_config or {}, sort_keys=True)
        return Watch(S3Listing(self.aws_conn_id, self.region_name, self.verify, config, wanted[0].folder), wanted)

    @overridable
    async def judge(self, answer: list[list[Item]], context: Context) -> Any:
        if self.check_fn is None:
            return True
        check_fn = self.check_fn
        if signature_of(check_fn).takes_any_keyword:
            check_fn = functools.partial(check_fn, **context.as_keywords())
        for one, items in zip(self._wanted(), answer, strict=True):
            files = [await self._metadata(one.bucket, item) for item in items]
            if not await call(instance_of(context, self), check_fn, files):
                return NotYet(f"check_fn does not accept {one}")
        return True

    async def _metadata(self, bucket: str, item: Item) -> Item:
        if any(name not in item for name in self.metadata_keys):
            item = item | (await self.hook.head_object(item["Key"], bucket) or {})
        return dict(item) if "*" in self.metadata_keys else {name: item.get(name) for name in self.metadata_keys}
