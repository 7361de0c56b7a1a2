"""Assets and the DAGs between them, drawn by the layout that draws a DAG's tasks."""

from collections.abc import Iterable
from typing import Any

from aioflow.engine.api.assets import AssetInfo
from aioflow.web.layout import lay_out


def draw_assets(assets: Iterable[AssetInfo]) -> dict[str, Any]:
    """Updates may go round in a circle. The layout then draws the edge that closes it from right to left."""
    nodes: dict[str, dict[str, Any]] = {}
    downstream: dict[str, dict[str, None]] = {}
    reading = []

    def dag(dag_id: str) -> str:
        nodes.setdefault(name := f"dag {dag_id}", {"kind": "dag", "label": dag_id, "uri": None, "updated_at": None})
        return name

    for number, asset in enumerate(assets):
        name = f"asset {number}"
        for dag_id in asset.producers:
            downstream.setdefault(dag(dag_id), {})[name] = None
        kind = "alias" if asset.is_alias else "asset"
        nodes[name] = {"kind": kind, "label": asset.name, "uri": asset.uri, "updated_at": asset.updated_at}
        downstream[name] = dict.fromkeys(map(dag, (*asset.consumers, *asset.readers)))
        reading += [(name, dag(dag_id)) for dag_id in asset.readers if dag_id not in asset.consumers]
    # The two spaces leave room for a box's round ends.
    plain = {"group": None, "mapped": False, "operator": ""}
    tasks = [
        {"task_id": name, "label": f"{node['label']}  ", "downstream": list(downstream.get(name, ())), **plain}
        for name, node in nodes.items()
    ]
    drawing, only_reads = lay_out({"tasks": tasks, "groups": [], "edge_labels": []}), set(reading)
    return {
        "width": drawing.width,
        "height": drawing.height,
        "nodes": [
            nodes[box.id] | {"x": box.x, "y": box.y, "width": box.width, "height": box.height}
            for box in drawing.boxes
            if box.id
        ],
        "links": [{"path": edge.path, "only_reads": edge[:2] in only_reads} for edge in drawing.edges],
    }
