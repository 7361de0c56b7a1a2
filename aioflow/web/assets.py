"""Routes for assets: the list, a graph across DAGs, and their updates."""

import asyncio
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from aioflow.model.assets.asset import Asset
from aioflow.web.asset_graph import draw_assets
from aioflow.web.shapes import Word
from aioflow.web.wire import Body, Name, Paging, Search, TheEngine, listing, reply

router = APIRouter(tags=["Assets"])

# A larger drawing could be neither read nor made quickly.
MOST_DRAWN = 200


class ListedAsset(BaseModel):
    name: str
    uri: str | None
    is_alias: bool
    producers: list[Word]
    consumers: list[Word]
    readers: list[Word]
    updated_at: datetime | None


class Assets(BaseModel):
    assets: list[ListedAsset]
    total_entries: int


class AssetNode(BaseModel):
    kind: Word = Field(description="asset, alias or dag.")
    label: str
    uri: str | None
    updated_at: datetime | None
    x: int
    y: int
    width: int
    height: int


class AssetEdge(BaseModel):
    path: Word = Field(description="For SVG.")
    only_reads: bool = Field(description="The DAG has the asset as an inlet, and is not scheduled on it.")


class AssetGraph(BaseModel):
    width: int
    height: int
    nodes: list[AssetNode]
    links: list[AssetEdge]
    drawn: int = Field(description=f"How many assets it has, which is at most {MOST_DRAWN}.")
    total_entries: int


class AssetEvent(BaseModel):
    id: int
    at: datetime
    uri: str
    extra: dict[str, Any]
    partition_key: str | None
    dag_id: str | None
    run_id: str | None
    task_id: str | None


class AssetEvents(BaseModel):
    asset_events: list[AssetEvent]


class AssetChoice(Body):
    search: Search = Field("", description="Words that are all in the name, the URI or the id of one of its DAGs.")
    dag_id: Name | None = None


class AssetFilter(Paging, AssetChoice):
    pass


class AssetEventFilter(Body):
    asset: str = Field(max_length=1500, description="Its URI or its name.")
    limit: int = Field(20, ge=0, le=100)


class AssetUpdate(Body):
    uri: str = Field(description="The asset's URI. The name of a declared asset does too.")
    name: str | None = Field(None, description="Needed only for an asset that no DAG declares with its name.")
    extra: dict[str, Any] | None = None
    partition_key: str | None = None


@router.get("/assets", response_model=Assets)
async def get_assets(engine: TheEngine, asked: Annotated[AssetFilter, Query()]) -> Response:
    """Those that loaded DAGs name, with the DAGs that update them, are scheduled on them and read them."""
    page = await engine.assets(**dict(asked))
    return listing("assets", list(map(asdict, page.items)), page.total)


@router.get("/assets/graph", response_model=AssetGraph)
async def get_asset_graph(engine: TheEngine, asked: Annotated[AssetChoice, Query()]) -> Response:
    """A drawing of the same assets and their DAGs."""
    page = await engine.assets(**dict(asked), limit=MOST_DRAWN)
    drawing = await asyncio.to_thread(draw_assets, page.items)
    return reply(drawing | {"drawn": len(page.items), "total_entries": page.total})


@router.get("/assets/events", response_model=AssetEvents)
async def get_asset_events(engine: TheEngine, asked: Annotated[AssetEventFilter, Query()]) -> Response:
    """One asset's latest updates, latest first."""
    return reply({"asset_events": list(map(asdict, await engine.asset_updates(asked.asset, limit=asked.limit)))})


@router.post("/assets/events", status_code=204)
async def create_asset_event(engine: TheEngine, asked: AssetUpdate) -> Response:
    """Assets have no ids here, so the body names one by its URI."""
    asset = asked.uri if asked.name is None else Asset(asked.name, asked.uri)
    await engine.update_asset(asset, asked.extra, asked.partition_key)
    return Response(status_code=204)
