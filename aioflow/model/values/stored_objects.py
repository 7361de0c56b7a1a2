"""The objects that the codec stores besides Python's own values: DataFrames, assets, and classes that say how."""

import dataclasses
import inspect
import json
import sys
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import cache
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary
from zoneinfo import ZoneInfo

from aioflow.exceptions import UnstorableValue
from aioflow.model.assets.asset import Asset, Dataset
from aioflow.model.host import running
from aioflow.model.support.importing import local_names, package_holding, portable_name

_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
_package: ContextVar[str] = ContextVar("aioflow_package", default="")
_NUMPY_NUMBERS = frozenset(
    "bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905
)


class Unbuilt:
    """A stored object that is only being passed on, perhaps by a process that lacks its class."""

    __slots__ = ("content", "tag")

    def __init__(self, tag: str, content: Any) -> None:
        self.tag, self.content = tag, content


def take_apart(value: Any) -> tuple[str, Any] | None:
    """A tag and simpler content, or None if the value is of no kind that is known here."""
    kind = type(value)
    if kind is Unbuilt:
        return value.tag, value.content
    if dataclasses.is_dataclass(kind):
        return "dataclass", [name_of(kind), fields_of(value)]
    if hasattr(kind, "serialize") and hasattr(kind, "deserialize"):
        return "serialized", [name_of(kind), getattr(kind, "__version__", 0), value.serialize()]
    if hasattr(kind, "__attrs_attrs__"):
        return "attrs", [name_of(kind), fields_of(value)]
    if isinstance(value, Asset):
        fields = {"name": value.name, "uri": value.uri, "group": value.group, "extra": value.extra}
        return "dataset" if isinstance(value, Dataset) else "asset", fields
    if isinstance(value, ZoneInfo) and value.key:
        return "zone", value.key
    if is_frame(value):
        return "dataframe", _parquet_of(value)
    return None


def is_frame(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def binary_content(content: str | bytes) -> bytes:
    """It is in base64 if it was inside the text."""
    return b64decode(content) if isinstance(content, str) else content


def with_class(value: Any) -> tuple[str, Any] | None:
    """As `take_apart`, for the values that a native DAG stores as plain data and Airflow rebuilds."""
    kind = type(value)
    if _is_model(kind):
        return "pydantic", [name_of(kind), value.model_dump(mode="json", by_alias=True, round_trip=True)]
    if kind.__module__ == "numpy" and kind.__name__ in _NUMPY_NUMBERS:
        return "numpy", [kind.__name__, value.item()]
    return None


def with_note(value: Any) -> list[Any] | None:
    """For a model, or an Enum of text or numbers: its class, its plain data, and what rebuilds it if that differs."""
    kind = type(value)
    if isinstance(value, Enum):
        return [name_of(kind), value.value] if isinstance(value, str | int | float) else None
    if not _is_model(kind):
        return None
    # Computed fields, and aliases that are only for output, would not validate.
    shown = value.model_dump(mode="json", by_alias=True)
    exact = value.model_dump(mode="json", by_alias=not _validates_by_name(), round_trip=True)
    return [name_of(kind), shown] if exact == shown else [name_of(kind), shown, exact]


def from_note(name: str, shown: Any, *exact: Any) -> Any:
    kind = class_named(name)
    if not hasattr(kind, "model_validate"):
        return _enum([name, shown])
    options = {"by_alias": False, "by_name": True} if _validates_by_name() else {}
    try:
        return kind.model_validate_json(json.dumps(exact[0] if exact else shown), **options)
    except ValueError:
        return shown


def enum_parts(member: Enum) -> tuple[str, Any]:
    return "enum", [name_of(type(member)), member.value]


def _is_model(kind: type) -> bool:
    return hasattr(kind, "model_dump") and hasattr(kind, "model_validate") and not hasattr(kind, "deserialize")


@cache
def _validates_by_name() -> bool:
    """Pydantic can, from 2.11."""
    model = getattr(sys.modules.get("pydantic"), "BaseModel", None)
    return model is not None and "by_name" in inspect.signature(model.model_validate_json).parameters


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of an instance of a dataclass or an attrs class."""
    kind = type(value)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else getattr(kind, "__attrs_attrs__", None)
    return None if fields is None else {field.name: getattr(value, field.name) for field in fields}


def name_of(kind: type) -> str:
    name = f"{portable_name(kind.__module__)}:{kind.__qualname__}"
    _classes[name] = kind
    return name


@contextmanager
def classes_beside(dag_file: str) -> Iterator[None]:
    """In this block, stored names mean the classes of that file's folder. Another folder may have the same names."""
    token = _package.set(package_holding(dag_file))
    try:
        yield
    finally:
        _package.reset(token)


def class_named(name: str) -> Any:
    """None if this process lacks the class, as a pure client does. No user's module is imported to find it."""
    module, _, path = name.partition(":")
    ti = running.get()
    for local in local_names(module, _package.get() or getattr(ti and ti.task.dag.origin, "package", "")):
        kind: Any = sys.modules.get(local)
        for step in path.split("."):
            kind = getattr(kind, "__dict__", {}).get(step)
        if isinstance(kind, type):
            return kind
    kind = _classes.get(portable_name(name))
    if kind is None and module.startswith("aioflow.") and (kind := _moved(path)):
        _classes[name] = kind
    return kind


def _moved(name: str) -> type | None:
    """One of aioflow's own classes, which the release that stored it had in another module."""
    own = (vars(module).get(name) for path, module in list(sys.modules.items()) if path.startswith("aioflow."))
    for kind in chain([getattr(sys.modules["aioflow"], name, None)], own):
        if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "deserialize")):
            return kind
    return None


def _dataclass(parts: list[Any]) -> Any:
    kind, fields = class_named(parts[0]), parts[1]
    if not dataclasses.is_dataclass(kind):
        return fields
    # The constructor is bypassed: __post_init__ has already had its effect on these fields.
    value: Any = object.__new__(kind)  # type: ignore[arg-type]
    for field in dataclasses.fields(kind):
        if field.name in fields:
            object.__setattr__(value, field.name, fields[field.name])
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
    return value


def _attrs(parts: list[Any]) -> Any:
    kind, fields = class_named(parts[0]), parts[1]
    if not hasattr(kind, "__attrs_attrs__"):
        return fields
    import attrs

    # As for a dataclass: converters have already had their effect.
    value = object.__new__(kind)
    for field in attrs.fields(kind):
        item = fields.get(field.name, field.default)
        if hasattr(field.default, "takes_self") and field.name not in fields:
            item = item.factory(value) if item.takes_self else item.factory()
        if item is not attrs.NOTHING:
            object.__setattr__(value, field.name, item)
    return value


def _pydantic(parts: list[Any]) -> Any:
    kind, data = class_named(parts[0]), parts[1]
    if not hasattr(kind, "model_validate"):
        return data
    try:
        return kind.model_validate_json(json.dumps(data))
    except ValueError:
        # The model has changed since. Old runs must still be readable.
        return data


def _enum(parts: list[Any]) -> Any:
    kind, value = class_named(parts[0]), parts[1]
    try:
        return kind(value) if kind is not None and issubclass(kind, Enum) else value
    except ValueError:
        # The member has been removed since.
        return value


def _numpy(parts: list[Any]) -> Any:
    try:
        import numpy
    except ImportError:
        return parts[1]
    return numpy.dtype(parts[0].rstrip("_")).type(parts[1])


def _serialized(parts: list[Any]) -> Any:
    name, version, data = parts
    rebuild = getattr(class_named(name), "deserialize", None)
    return data if rebuild is None else rebuild(data, version)


def _parquet_of(frame: Any) -> bytes:
    try:
        # Floats seldom repeat, and trying a dictionary on them takes most of the time. Nothing reads the statistics.
        return bytes(frame.to_parquet(engine="pyarrow", use_dictionary=_may_repeat(frame), write_statistics=False))
    except ImportError:
        raise UnstorableValue("A DataFrame is stored as Parquet, which needs `pip install pyarrow`.") from None
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UnstorableValue(
            f"This DataFrame cannot be stored as Parquet: {error}. Give each column one type, as with .astype(str)."
        ) from None


def _may_repeat(frame: Any) -> list[str] | bool:
    """The columns that are not floats, or True for all where Parquet's names for them are not plain to see."""
    columns = list(frame.dtypes.items())
    if type(frame.index).__name__ != "RangeIndex" or any(type(name) is not str for name, _ in columns):
        return True
    return [name for name, kind in columns if kind.kind != "f"]


def _dataframe(content: str | bytes) -> Any:
    parquet = binary_content(content)
    try:
        import pandas
        import pyarrow

        return pandas.read_parquet(pyarrow.BufferReader(parquet), engine="pyarrow")
    except ImportError:
        # A client without pandas can still list the task's XComs.
        return parquet


BUILDERS: dict[str, Callable[[Any], Any]] = {
    "dataclass": _dataclass,
    "serialized": _serialized,
    "attrs": _attrs,
    "pydantic": _pydantic,
    "numpy": _numpy,
    "enum": _enum,
    "asset": lambda fields: Asset(**fields),
    "dataset": lambda fields: Dataset(**fields),
    "zone": ZoneInfo,
    "dataframe": _dataframe,
}
