"""Mappers turn the key of an asset's update into the keys of the runs that it feeds."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any, ClassVar, Self, TypeVar

from aioflow.exceptions import DagDefinitionError
from aioflow.model.assets.partition import checked_key
from aioflow.model.assets.partition_windows import WaitForAll, WaitPolicy, Window

T = TypeVar("T")

DEFAULT_DOWNSTREAM_KEYS = 1000
LARGEST_WINDOW = 200_000


class PartitionMapper:
    """Subclass this, and write `to_downstream`, for a mapper of your own.

    An update that fans out to more than `max_downstream_keys` (1,000) is refused.
    """

    is_rollup: ClassVar[bool] = False
    expected_decoded_type: ClassVar[type] = str
    max_downstream_keys: int | None = None

    def __init__(self, *, max_downstream_keys: int | None = None) -> None:
        if max_downstream_keys is not None and (type(max_downstream_keys) is not int or max_downstream_keys < 1):
            raise DagDefinitionError(f"max_downstream_keys is a whole number, 1 or more, not {max_downstream_keys!r}.")
        self.max_downstream_keys = max_downstream_keys

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        base = PartitionMapper
        if (cls.decode_downstream is base.decode_downstream) != (cls.encode_upstream is base.encode_upstream):
            raise DagDefinitionError(
                f"{cls.__name__} has only one of decode_downstream and encode_upstream, so no roll-up could ever "
                "match its keys. Write both."
            )

    def to_downstream(self, key: str) -> str | Iterable[str]:
        """The key or keys that this one feeds. Raise to refuse it."""
        raise NotImplementedError(f"{type(self).__name__} must define to_downstream.")

    def decode_downstream(self, downstream_key: str) -> Any:
        """What a window starts from."""
        return downstream_key

    def encode_upstream(self, decoded: Any, /) -> Any:
        """The key of one member of a window."""
        return decoded

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return None

    def carry_partition_date(self, source_partition_date: datetime | None) -> datetime | None:
        """The date of a partition whose key gives none, from that of the run which made the update."""
        return None

    def serialize(self) -> dict[str, Any]:
        """Airflow stores a mapper this way. aioflow uses the object itself."""
        return {}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls()

    def _repeats_text(self) -> bool:
        return True


def repeats_text(mapper: PartitionMapper) -> bool:
    """Whether text that a caller chose can come through into the mapper's keys. A user's own may do anything."""
    return not type(mapper).__module__.startswith("aioflow.model.") or mapper._repeats_text()


def downstream_keys(mapper: PartitionMapper, key: str) -> list[str]:
    """Checked, in order, and no more than the mapper allows."""
    most = mapper.max_downstream_keys or DEFAULT_DOWNSTREAM_KEYS
    keys = list(islice(_each(mapper, key), most + 1))
    if len(keys) > most:
        raise ValueError(f"It fans out to more than {most:,} keys. Raise the mapper's max_downstream_keys.")
    return sorted(set(map(checked_key, keys)))


def expect(kind: type[T], given: object, role: str) -> T:
    if not isinstance(given, kind):
        remedy = f"Write {given.__name__}()." if isinstance(given, type) else f"Give a {kind.__name__}."
        raise DagDefinitionError(f"{role} is {given!r:.80}. {remedy}")
    return given


def _each(mapper: PartitionMapper, key: str) -> Iterable[str]:
    mapped = mapper.to_downstream(key)
    if not isinstance(mapped, Iterable):
        raise TypeError(f"{type(mapper).__name__}.to_downstream returned {mapped!r:.80}. Return a key, or several.")
    return [mapped] if isinstance(mapped, str) else mapped


def only_key(mapper: PartitionMapper, key: str) -> str:
    mapped = mapper.to_downstream(key)
    if not isinstance(mapped, str):
        raise TypeError(f"{type(mapper).__name__} gave {mapped!r:.80} where exactly one key is needed.")
    return mapped


class IdentityMapper(PartitionMapper):
    """Gives the same key. This is the default."""

    def to_downstream(self, key: str) -> str:
        return key

    def carry_partition_date(self, source_partition_date: datetime | None) -> datetime | None:
        return source_partition_date


class AllowedKeyMapper(PartitionMapper):
    """Passes the listed keys, and refuses the rest."""

    def __init__(self, allowed_keys: Iterable[str], *, max_downstream_keys: int | None = None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        if isinstance(allowed_keys, str):
            raise DagDefinitionError(f"AllowedKeyMapper takes a list of keys. Write [{allowed_keys!r}].")
        self.allowed_keys = list(map(checked_key, allowed_keys))
        self._allowed = frozenset(self.allowed_keys)

    def to_downstream(self, key: str) -> str:
        if key not in self._allowed:
            raise ValueError(f"It is not among the allowed keys, {self.allowed_keys[:20]!r:.200}.")
        return key

    def _repeats_text(self) -> bool:
        return False


class FixedKeyMapper(PartitionMapper):
    """Always gives one key."""

    def __init__(self, downstream_key: str, *, max_downstream_keys: int | None = None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        self.downstream_key = checked_key(downstream_key)

    def to_downstream(self, key: str) -> str:
        return self.downstream_key

    def _repeats_text(self) -> bool:
        return False


class _Combined(PartitionMapper):
    def __init__(self, *mappers: PartitionMapper, max_downstream_keys: int | None = None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        name = type(self).__name__
        if len(mappers) < 2:
            raise DagDefinitionError(f"{name} takes two or more mappers, each as an argument of its own.")
        self.mappers = [expect(PartitionMapper, mapper, f"A part of {name}") for mapper in mappers]


class ChainMapper(_Combined):
    """Applies each mapper to the keys that the one before gave."""

    def to_downstream(self, key: str) -> str | Iterable[str]:
        keys = [key]
        for mapper in self.mappers:
            keys = _bounded(mapped for each in keys for mapped in _each(mapper, each))
        return keys[0] if len(keys) == 1 else keys

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.mappers[-1].to_partition_date(downstream_key)

    def _repeats_text(self) -> bool:
        return all(map(repeats_text, self.mappers))


class ProductMapper(_Combined):
    """Splits a key at the delimiter, and gives each piece to its own mapper."""

    def __init__(self, *mappers: PartitionMapper, delimiter: str = "|", max_downstream_keys: int | None = None) -> None:
        super().__init__(*mappers, max_downstream_keys=max_downstream_keys)
        if not isinstance(delimiter, str) or not delimiter:
            raise DagDefinitionError(f"ProductMapper's delimiter must be text that is not empty, not {delimiter!r}.")
        self.delimiter = delimiter

    def to_downstream(self, key: str) -> str:
        pieces = key.split(self.delimiter)
        if len(pieces) != len(self.mappers):
            raise ValueError(f"It must be {len(self.mappers)} pieces joined by {self.delimiter!r}, not {len(pieces)}.")
        return self.delimiter.join(map(only_key, self.mappers, pieces))

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        pieces = downstream_key.split(self.delimiter)
        if len(pieces) != len(self.mappers):
            return None
        dates = [mapper.to_partition_date(piece) for mapper, piece in zip(self.mappers, pieces, strict=True)]
        found = [date for date in dates if date is not None]
        return found[0] if len(found) == 1 else None

    def _repeats_text(self) -> bool:
        return any(map(repeats_text, self.mappers))


class WindowedMapper(PartitionMapper):
    def __init__(self, upstream_mapper: PartitionMapper, window: Window, max_downstream_keys: int | None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        self.upstream_mapper = expect(PartitionMapper, upstream_mapper, "upstream_mapper")
        self.window = expect(Window, window, "window")

    def _members(self, key: str) -> list[Any]:
        return _bounded(iter(self.window.to_upstream(self.upstream_mapper.decode_downstream(key))))


class RollupMapper(WindowedMapper):
    """Many keys feed one run, which waits until enough of its window's keys have arrived for the policy.

    A window has up to 200,000 keys. It counts on the wall clock, so give the mapper the producer's `timezone`.
    """

    is_rollup: ClassVar[bool] = True

    def __init__(
        self,
        *,
        upstream_mapper: PartitionMapper,
        window: Window,
        wait_policy: WaitPolicy | None = None,
        max_downstream_keys: int | None = None,
    ) -> None:
        super().__init__(upstream_mapper, window, max_downstream_keys)
        given, wanted = self.upstream_mapper.expected_decoded_type, self.window.expected_decoded_type
        if given is not wanted:
            raise DagDefinitionError(
                f"{type(self.window).__name__} starts from a {wanted.__name__}, but "
                f"{type(self.upstream_mapper).__name__} gives a {given.__name__}. Pair a calendar window with a "
                "StartOf mapper, and SegmentWindow with one such as FixedKeyMapper."
            )
        self.wait_policy = WaitForAll() if wait_policy is None else expect(WaitPolicy, wait_policy, "wait_policy")

    def to_downstream(self, key: str) -> str | Iterable[str]:
        return self.upstream_mapper.to_downstream(key)

    def to_upstream(self, downstream_key: str) -> frozenset[str]:
        return frozenset(map(self.upstream_mapper.encode_upstream, self._members(downstream_key)))

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.upstream_mapper.to_partition_date(downstream_key)

    def _repeats_text(self) -> bool:
        return repeats_text(self.upstream_mapper)


def _bounded(members: Iterator[T]) -> list[T]:
    found = list(islice(members, LARGEST_WINDOW + 1))
    if len(found) > LARGEST_WINDOW:
        raise ValueError(f"It stands for over {LARGEST_WINDOW:,} keys. Use a smaller window.")
    return found
