"""Assets (Airflow 2's datasets): names for data that tasks update, and conditions on them that start runs."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from aioflow.exceptions import DagDefinitionError
from aioflow.model.arguments import as_list

if TYPE_CHECKING:
    from aioflow.model.dag import DAG
    from aioflow.model.watchers import AssetWatcher

# In Azure's URIs, the part before the @ is the container.
_LOGIN = re.compile(r"^(?!(?:abfs|wasb)s?://[\w$-]+@)([^/]*://)[^/?#]*@", re.IGNORECASE)


class AssetCondition:
    """An asset, or several joined by `&` and `|`. Updates are matched by their keys: see `Asset.keys`."""

    dag: Any = None
    """The DAG that updates it, if `@asset` made it."""
    requires_batching = False
    """Whether it can take more than one update to meet it."""

    def __and__(self, other: "AssetCondition") -> "AssetCondition":
        return AssetAll(self, other)

    def __or__(self, other: "AssetCondition") -> "AssetCondition":
        return AssetAny(self, other)

    def leaves(self) -> Iterator["AssetRef"]:
        raise NotImplementedError

    def is_met(self, updated: Container[str]) -> bool:
        raise NotImplementedError


class AssetRef(AssetCondition):
    """Stands for whichever asset has a given name or URI."""

    def __init__(self, kind: str, label: str) -> None:
        if not isinstance(label, str) or not label.strip():
            raise DagDefinitionError(f"An asset's {kind} must be text that is not empty, not {label!r}.")
        if len(label.encode(errors="replace")) > 1500:
            raise DagDefinitionError(f"An asset's {kind} is over 1,500 bytes: {label:.80}. Shorten it.")
        self.key = f"{kind} {label}"
        self.label = label

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of the conditions that an update of this satisfies."""
        return (self.key,)

    def leaves(self) -> Iterator["AssetRef"]:
        yield self

    def is_met(self, updated: Container[str]) -> bool:
        return self.key in updated

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AssetRef) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return self.label

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.label!r})"


@dataclass
class AssetAccessControl:
    """Which teams may update an asset, and be started by it. aioflow has no teams, so this restricts nothing."""

    producer_teams: Sequence[str] = ()
    consumer_teams: Sequence[str] | None = None
    allow_global: bool = True

    def __post_init__(self) -> None:
        for teams in (self.producer_teams, self.consumer_teams or ()):
            if isinstance(teams, str) or not all(isinstance(team, str) and team.strip() for team in teams):
                raise DagDefinitionError(f"AssetAccessControl is given the teams {teams!r}. Give a list of names.")


class Asset(AssetRef):
    """A name for data. A task's success updates its `outlets`, which starts the DAGs that are scheduled on them.

    Two assets are the same if their URIs are, and one with no URI has its name as its URI. `Asset.ref(name=)` and
    `Asset.ref(uri=)` stand for one that is declared elsewhere.

    A task attaches up to 1 MB of JSON to an update with `outlet_events[asset].extra`. It reads what started its run in
    `triggering_asset_events[asset]`, and all updates of one of its `inlets` in `inlet_events[asset]`.
    """

    def __init__(
        self,
        name: str | None = None,
        uri: str | None = None,
        *,
        group: str = "asset",
        extra: dict[str, Any] | None = None,
        watchers: "Sequence[AssetWatcher] | None" = None,
        access_control: AssetAccessControl | None = None,
    ) -> None:
        super().__init__("uri", _normal_uri(name if uri is None else uri))
        self.uri = self.label
        self.name = self.label = _without_login(name or self.uri)
        self.group = group
        self.extra = extra or {}
        self.watchers = _checked_watchers(self, watchers) if watchers else []
        if not isinstance(access_control, AssetAccessControl | None):
            raise DagDefinitionError(f"access_control of {self!r} is {access_control!r}. Give an AssetAccessControl.")
        self.access_control = access_control

    @property
    def keys(self) -> tuple[str, ...]:
        return self.key, f"name {self.name}"

    @staticmethod
    def ref(*, name: str | None = None, uri: str | None = None) -> AssetRef:
        return AssetRef("uri", _normal_uri(uri)) if name is None else AssetRef("name", _without_login(name))

    def __fspath__(self) -> str:
        return self.uri


class Dataset(Asset):
    """An asset, with Airflow 2's name and order of arguments."""

    def __init__(self, uri: str | None = None, extra: dict[str, Any] | None = None, **more: Any) -> None:
        super().__init__(uri=uri, extra=extra, **more)


class AssetAlias(AssetRef):
    """An outlet whose assets the task names as it runs. A DAG scheduled on the alias runs for any of them.

    The task calls `outlet_events[alias].add(asset)`.
    """

    def __init__(self, name: str, *, group: str = "asset") -> None:
        super().__init__("alias", name)
        self.name = name
        self.group = group


class _Joined(AssetCondition):
    sign: str

    def __init__(self, *parts: AssetCondition) -> None:
        if not parts:
            raise DagDefinitionError("A condition on assets is empty. Name at least one asset.")
        self.objects: list[AssetCondition] = []
        for part in parts:
            if not isinstance(part, AssetCondition):
                raise DagDefinitionError(f"{part!r} is not an asset. Write Asset({part!r}) if it names one.")
            self.objects += part.objects if isinstance(part, _Joined) and part.sign == self.sign else [part]
        needs_all = self.sign == "&" and len(self.objects) > 1
        self.requires_batching = needs_all or any(part.requires_batching for part in parts)

    def leaves(self) -> Iterator[AssetRef]:
        for part in self.objects:
            yield from part.leaves()

    def __str__(self) -> str:
        return f" {self.sign} ".join(f"({part})" if isinstance(part, _Joined) else str(part) for part in self.objects)


class AssetAll(_Joined):
    """`a & b`: met once each of them has been updated."""

    sign = "&"

    def is_met(self, updated: Container[str]) -> bool:
        return all(part.is_met(updated) for part in self.objects)


class AssetAny(_Joined):
    """`a | b`: met once any of them has been updated."""

    sign = "|"

    def is_met(self, updated: Container[str]) -> bool:
        return any(part.is_met(updated) for part in self.objects)


@dataclass
class Metadata:
    """Yield this from a task to attach `extra` to the update of one of its outlets."""

    asset: Asset | str
    extra: dict[str, Any] = field(default_factory=dict)
    alias: AssetAlias | str | None = None


def as_condition(assets: Any) -> AssetCondition:
    """A list of assets means all of them."""
    if isinstance(assets, AssetCondition):
        return assets
    return AssetAll(*assets) if isinstance(assets, list | tuple | set | frozenset) else AssetAll(assets)


def refs_in(declared: Any) -> list[AssetRef]:
    """The assets in `inlets` or `outlets`. Airflow also takes lineage objects there, which schedules ignore."""
    return [each for each in as_list(declared) if isinstance(each, AssetRef)]


def declared_assets(dag: "DAG") -> Iterator[Asset]:
    """The assets in the DAG's schedule, and in its tasks' inlets and outlets."""
    condition = dag.timetable.asset_condition
    named = [*condition.leaves()] if condition else []
    for task in dag.task_dict.values():
        if task.inlets or task.outlets:
            named += (*refs_in(task.inlets), *refs_in(task.outlets))
    return (each for each in named if isinstance(each, Asset))


def _checked_watchers(asset: Asset, watchers: Any) -> "list[AssetWatcher]":
    from aioflow.model.watchers import AssetWatcher

    if not isinstance(watchers, list | tuple) or not all(isinstance(each, AssetWatcher) for each in watchers):
        raise DagDefinitionError(f"watchers of {asset!r} is {watchers!r}. Give a list of AssetWatcher(name, trigger).")
    return list(watchers)


def _without_login(label: Any) -> Any:
    """Drop the credentials, since names and URIs are stored and shown."""
    return _LOGIN.sub(r"\1", label) if isinstance(label, str) else label


def _normal_uri(uri: Any) -> Any:
    if not isinstance(uri, str) or "://" not in uri:
        return uri
    parts = urlsplit(_without_login(uri))
    query = "&".join(sorted(parts.query.split("&")))
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}{'?' if query else ''}{query}"
